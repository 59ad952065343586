import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    PlainValidator,
    ValidationInfo,
    field_serializer,
    model_validator,
)

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.schema import POSITIONAL, Settings
from fdpo_ds.common.storage import hash_values
from fdpo_ds.objective.divergences import Divergence, built_in
from fdpo_ds.objective.lookup import checked_name_or_formula, get_loss, loss_name
from fdpo_ds.objective.pair_logps import PairLoss, traits_of
from fdpo_ds.objective.pair_losses import BUILT_IN

Alpha = Annotated[float, Field(ge=-20, le=20)]
_FOR_EVERY_LOSS = ("divergence", "margin_column", "ld_alpha")
"""With several losses, each but sft must obey these. Any other setting needs only one loss that obeys it."""


def _checked(divergence: object, info: ValidationInfo) -> str | Divergence:
    if isinstance(divergence, Divergence):
        return divergence
    return checked_name_or_formula(str(divergence), bool(info.data.get("allow_any_generator")))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def loss_types(value: Any) -> list[Any]:
    """Built-in names in lower case. A string may list several, as in "sigmoid,sft"."""
    parts = ([one] if callable(one) else str(one).replace(",", " ").split() for one in _as_list(value))
    words = [word for part in parts for word in part]
    return [word if callable(word) or ":" in word else word.lower() for word in words]


def _checked_losses(value: Any) -> list[Any]:
    losses = loss_types(value)
    for loss in losses:
        get_loss(loss)
    return losses


def objective_name(values: Mapping[str, Any]) -> str:
    """A short name for recorded settings: "squaredpo", "ipo", "sigmoid_norm squaredpo" or "sigmoid+sft"."""
    losses, divergence = "+".join(values.get("loss_type") or ["sigmoid"]), values["divergence"]
    return divergence if losses == "sigmoid" else losses if divergence == "dpo" else f"{losses} {divergence}"


class ObjectiveSettings(Settings):
    """Objective"""

    loss_type: Annotated[list[Any], BeforeValidator(_checked_losses)] = Field(
        ["sigmoid"],
        min_length=1,
        description=f"One or more of {', '.join(BUILT_IN)}, or your own as module:function. Naming a loss makes the "
        "default divergence dpo, and the default β 0.1 (2 for simpo, 0.001 for cal_dpo).",
    )
    loss_weights: Annotated[list[float], BeforeValidator(_as_list)] = Field([])
    """One weight for each loss. They are not normalised. Default: 1 for each."""
    allow_any_generator: bool = False
    """Train with a generator that is not DPO-inducing, as a baseline."""
    divergence: Annotated[str | InstanceOf[Divergence], PlainValidator(_checked)] = Field(
        "squaredpo", description=f'{", ".join(built_in())}, or a generator as a formula in t, such as "log(t)**2/2".'
    )
    beta: float = Field(0.01, gt=0)
    """The strength of the pull toward the reference."""
    f_alpha_divergence_coef: Alpha = 0.5
    """α of the alpha divergence, as TRL defines it: 1 is dpo and 0 is forward_kl."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The assumed share of flipped labels (conservative DPO)."""
    nll_weight: float = Field(0.0, ge=0)
    """The weight of an added term: each chosen response's negative log-likelihood per token, averaged over pairs."""
    rpo_alpha: float = Field(0.0, ge=0)
    """The weight of an added sft loss, which is pooled over the step's chosen tokens."""
    ld_alpha: float | None = Field(None, ge=0, le=1)
    """LD-DPO: multiply by this the log-probs of the tokens past the shorter response's length."""
    use_weighting: bool = False
    """WPO: weight each pair by how likely the policy finds its two responses."""
    margin_column: str | None = None
    """A numeric column of the data that is subtracted from each pair's reward margin."""
    weight_column: str | None = None
    """A numeric column of the data that multiplies each pair's loss."""
    discopop_tau: float = Field(0.05, gt=0)
    """The temperature of discopop's gate."""
    dpop_lambda: float = Field(50.0, ge=0)
    """The weight of dpop's penalty on a chosen response that falls below the reference."""
    dpo_shift_lambda: float = Field(0.95, gt=0, le=1)
    """The factor on the rejected response's reward in dpo_shift. 1 is DPO."""
    bdpo_lambda: float = Field(0.5, gt=0, lt=1)
    """The policy's share in bdpo's mixture of the policy and the reference."""
    simpo_gamma: float = Field(0.5, ge=0)
    """simpo's target margin γ. This is γ itself, not γ/β."""
    cpo_alpha: float = Field(1.0, ge=0)
    """The weight of cpo's likelihood term."""

    @model_validator(mode="before")
    @classmethod
    def _as_published(cls, values: Any) -> Any:
        """A loss that is named does not inherit SquaredPO or its β."""
        try:
            # sft has no β, so it comes last.
            first, *_ = map(get_loss, sorted(loss_types(values["loss_type"]), key=lambda loss: loss == "sft"))
        except (KeyError, TypeError, ValueError):
            # No loss is named, or the field's own check will say what is wrong.
            return values
        return {"divergence": "dpo", **traits_of(first).defaults, **values}

    @model_validator(mode="after")
    def _has_a_meaning(self) -> Self:
        traits = {loss_name(name): traits_of(loss) for name, loss in zip(self.loss_type, self.losses, strict=True)}
        if self.loss_weights and len(self.loss_weights) != len(self.loss_type):
            raise ValueError(f"--loss_weights needs one weight for each loss: {len(self.loss_type)} here")
        if "exo_pair" in traits and not self.label_smoothing:
            raise ValueError("exo_pair needs --label_smoothing above 0, such as 0.001")
        neutral = {name: field.default for name, field in ObjectiveSettings.model_fields.items()}
        neutral["divergence"] = "dpo"
        optional = {setting for loss in BUILT_IN.values() for setting in traits_of(loss).obeys}
        for setting in sorted(name for name in optional if getattr(self, name) != neutral[name]):
            ignoring = [name for name, own in traits.items() if setting not in own.obeys]
            if len(ignoring) < len(traits):
                ignoring = [name for name in ignoring if name != "sft" and setting in _FOR_EVERY_LOSS]
            if ignoring:
                raise ValueError(_without_meaning(setting, ignoring[0]))
        weighting = "use_weighting" if self.use_weighting else "weight_column" if self.weight_column else None
        if weighting and (sorting := traits.keys() & {"aot", "aot_unpaired"}):
            raise ValueError(f"--{weighting} has no meaning with {min(sorting)}, which sorts the pairs. Leave it out")
        if self.use_weighting and self.weight_column and (self.rpo_alpha or "sft" in traits):
            raise ValueError("--use_weighting pools the sft term over the step, so --weight_column cannot weight it")
        return self

    @field_serializer("loss_type")
    def _loss_names(self, losses: list[Any]) -> list[str]:
        return list(map(loss_name, losses))

    @property
    def losses(self) -> list[PairLoss]:
        return list(map(get_loss, self.loss_type))

    @property
    def own_losses(self) -> list[PairLoss]:
        """The user's functions, which may read any column."""
        return [loss for loss in self.losses if loss not in BUILT_IN.values()]

    @property
    def loss_fingerprint(self) -> str | None:
        """A hash of the source files that define the user's functions, and of any arguments bound by `partial`."""
        sources = []
        for loss in self.own_losses:
            function, *bound = (loss.func, loss.args, loss.keywords) if isinstance(loss, partial) else (loss,)
            file = getattr(inspect.getmodule(function), "__file__", None)
            sources.append([file and Path(file).read_bytes().hex(), repr(bound)])
        return hash_values(sources) if sources else None

    @property
    def named_columns(self) -> list[str]:
        return [name for name in (self.margin_column, self.weight_column) if name]

    @property
    def needs_clipping(self) -> bool:
        """Unless the gradient is known to be bounded, one pair can give a gradient norm of 1e20."""
        known = built_in(self.f_alpha_divergence_coef).get(self.divergence)  # type: ignore[arg-type]
        return known is None or known.exponent is not None or not all(traits_of(loss).bounded for loss in self.losses)

    def refuse_unclipped(self, statement: str) -> None:
        """Refuses a file that turns clipping off, which is harmless in the trainer that the file was written for."""
        if self.needs_clipping:
            raise UserError(
                f"{statement} turns gradient clipping off. This objective's gradient is unbounded, so one pair could "
                "destroy the run. Remove that line, or confirm it with --max_grad_norm 0."
            )


def _without_meaning(setting: str, loss: str) -> str:
    if loss not in BUILT_IN:
        return f'If {loss} obeys --{setting}, decorate it with @fdpo_ds.pair_loss("{setting}"). If not, leave that out'
    obeying = ", ".join(name for name, other in BUILT_IN.items() if setting in traits_of(other).obeys)
    way_out = "Give --divergence dpo" if setting == "divergence" else "Leave it out"
    return f"--{setting} has no meaning with the loss {loss}. {way_out}, or choose from {obeying}"


class GeneratorSettings(Settings):
    """Generator"""

    generator: Annotated[str, POSITIONAL]
    """A built-in divergence's name, or a formula in t such as "log(t)**2/2"."""
    f_alpha_divergence_coef: Alpha = 0.5
    """α, for the generator named alpha."""
    as_json: bool = Field(False, alias="json")
    """Print JSON."""


class DivergenceSettings(GeneratorSettings):
    """Say whether a generator is DPO-inducing and displacement-resistant, and why."""

    output_dir: Path = Path("figures")
    """Where the figures go."""


class SimplexSettings(GeneratorSettings):
    """Solve the full and the in-sample problem over a few responses, to see what displacement a generator implies."""

    reference: list[float] = Field([0.3, 0.3, 0.2, 0.2])
    """Each response's probability under the reference."""
    rewards: list[float] = Field([1.0, 0.0, 1.0, 0.5])
    """Each response's reward."""
    in_sample: list[int] = Field([0, 1])
    """The responses that the data holds, counted from 0."""
    beta: float = Field(1.0, gt=0)
    """The strength of the pull toward the reference, on the rewards' scale."""
