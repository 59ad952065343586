"""From a model's name to its files on this machine, so that one run reads one revision throughout."""

import json
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fdpo_ds.errors import UserError, first_line
from fdpo_ds.model.settings import ModelSettings
from fdpo_ds.storage import hash_files, hash_values

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = (["model*.safetensors", "adapter_model.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"])


@dataclass(frozen=True)
class ModelFiles:
    base_name: str
    """The hub name or absolute path that an exported adapter points back to."""
    base: Path
    adapter: Path | None
    settings: ModelSettings
    load_in_4bit: bool = False

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and of the settings that shape them."""
        files = [
            self.base / "config.json",
            *sorted([*self.base.glob("*.safetensors"), *self.base.glob(_WEIGHTS[1][0])]),
        ]
        if self.adapter:
            files += sorted(self.adapter.glob("adapter_*.*"))
        files += sorted(self.base.glob("*.py")) if self.settings.trust_remote_code else []
        return hash_values(hash_files(files), self.load_in_4bit)

    def check_weights(self) -> None:
        """That they are all there and whole, without loading them."""
        index = self.base / "model.safetensors.index.json"
        names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]
        for name in () if any(self.base.glob(_WEIGHTS[1][0])) else names:
            try:
                safe_open(self.base / name, "numpy")
            except (OSError, SafetensorError) as error:
                raise self.failure("weights", error) from None

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").exists() else self.base
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.settings.trust_remote_code)
        except (OSError, ValueError) as error:
            raise self.failure("tokenizer", error) from None
        # Without its files, transformers makes a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise UserError(f"{self.base_name} has no tokenizer files. Save the tokenizer into the model's folder.")
        if template := self.settings.chat_template_path:
            try:
                tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise UserError(f"Cannot read --chat_template_path {template}: {first_line(error)}") from None
        return tokenizer

    def failure(self, part: str, error: Exception) -> UserError:
        if "trust_remote_code" in str(error):
            return UserError(f"{self.base_name} needs its own Python code. If you trust it, pass --trust_remote_code.")
        return UserError(f"Cannot load the {part} of {self.base_name}: {first_line(error)}")

    @property
    def has_tokenizer(self) -> bool:
        return any((folder / "tokenizer_config.json").exists() for folder in (self.base, self.adapter) if folder)


def find_model(name: str, settings: ModelSettings | None = None, with_weights: bool = True) -> ModelFiles:
    settings = settings or ModelSettings()
    download = partial(
        _folder, small_files=_SMALL_FILES + ["*.py"] * settings.trust_remote_code, with_weights=with_weights
    )
    folder = download(name)
    adapter = None
    if (folder / "adapter_config.json").exists():
        adapter, name = folder, json.loads((folder / "adapter_config.json").read_text()).get("base_model_name_or_path")
        if not name:
            raise UserError(f"{adapter / 'adapter_config.json'} names no base model. Set its base_model_name_or_path.")
        folder = adapter if (adapter / "config.json").exists() else download(name, role=f", the base of {adapter}")
    if not (folder / "config.json").exists():
        hint = f" Did you mean {folder / 'final'}?" if (folder / "final").exists() else ""
        raise UserError(f"{name} holds no config.json or adapter_config.json, so it is not a model.{hint}")
    return ModelFiles(
        str(folder) if Path(name).expanduser().is_dir() else name,
        folder,
        adapter,
        settings,
        getattr(settings, "load_in_4bit", False),
    )


def _folder(name: str, small_files: list[str], with_weights: bool, role: str = "") -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"There is no model folder {name}{role}. Give a folder or a hub name.")

    from huggingface_hub import snapshot_download

    for weights in _WEIGHTS if with_weights else [[]]:
        try:
            path = Path(snapshot_download(name, allow_patterns=small_files + weights))
        except Exception as error:  # The hub's client raises a kind for each way to fail.
            raise UserError(
                f"Cannot get the model {name}{role} ({type(error).__name__}). Check the name and the network; "
                "for a gated or private model, accept its terms and run `hf auth login`."
            ) from None
        if any(file for pattern in weights for file in path.glob(pattern)):
            break
    return path
