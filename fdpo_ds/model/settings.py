from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fdpo_ds.schema import Settings


def _names(value: Any) -> Any:
    """Takes `q_proj v_proj`, `q_proj,v_proj` and a YAML list alike."""
    parts = [value] if isinstance(value, str) else value
    return " ".join(map(str, parts)).replace(",", " ").split() if isinstance(parts, list) else value


Names = Annotated[list[str], BeforeValidator(_names)]


class ModelSettings(Settings):
    """Model"""

    model_name_or_path: str | None = None
    """A hub model, a model folder or a PEFT adapter."""


class LoraSettings(Settings):
    """LoRA"""

    lora_r: int = Field(16, ge=0)
    """The adapter's rank. 0 trains all weights."""
    lora_alpha: int = Field(32, gt=0)
    """The adapter's output is scaled by lora_alpha / lora_r."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input during training. All other dropout is always off."""
    lora_target_modules: Names = Field(["all-linear"], min_length=1)
    """The layers to adapt, such as q_proj v_proj. all-linear is every linear layer of the decoder."""


class ScoringSettings(Settings):
    """Scoring"""

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The weights' and activations' type. auto is bfloat16 on a GPU and float32 on a CPU."""
    scoring_path: Literal["auto", "plain"] = "auto"
    """plain uses the model's own forward pass on padded batches. auto does so only for models that need it."""
