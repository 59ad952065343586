"""From a model's name to its files on this machine, so that one run reads one revision throughout."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fdpo_ds.errors import UserError, first_line
from fdpo_ds.storage import hash_files

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = (["model*.safetensors", "adapter_model.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"])


@dataclass(frozen=True)
class ModelFiles:
    base_name: str
    """The hub name or absolute path that an exported adapter points back to."""
    base: Path
    adapter: Path | None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and of the settings that shape them."""
        files = [
            self.base / "config.json",
            *sorted([*self.base.glob("*.safetensors"), *self.base.glob(_WEIGHTS[1][0])]),
        ]
        if self.adapter:
            files += sorted(self.adapter.glob("adapter_*.*"))
        return hash_files(files)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").exists() else self.base
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the tokenizer of {self.base_name}: {first_line(error)}") from None
        # Without its files, transformers makes a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise UserError(f"{self.base_name} has no tokenizer files. Save the tokenizer into the model's folder.")
        return tokenizer

    @property
    def has_tokenizer(self) -> bool:
        return any((folder / "tokenizer_config.json").exists() for folder in (self.base, self.adapter) if folder)


def find_model(name: str) -> ModelFiles:
    folder = _folder(name)
    adapter = None
    if (folder / "adapter_config.json").exists():
        adapter, name = folder, json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        folder = adapter if (adapter / "config.json").exists() else _folder(name, f", the base of {adapter}")
    if not (folder / "config.json").exists():
        hint = f" Did you mean {folder / 'final'}?" if (folder / "final").exists() else ""
        raise UserError(f"{name} holds no config.json or adapter_config.json, so it is not a model.{hint}")
    return ModelFiles(str(folder) if Path(name).expanduser().is_dir() else name, folder, adapter)


def _folder(name: str, role: str = "") -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"There is no model folder {name}{role}. Give a folder or a hub name.")

    from huggingface_hub import snapshot_download

    for weights in _WEIGHTS:
        try:
            path = Path(snapshot_download(name, allow_patterns=_SMALL_FILES + weights))
        except Exception as error:  # The hub's client raises a kind for each way to fail.
            raise UserError(
                f"Cannot get the model {name}{role} ({type(error).__name__}). Check the name and the network; "
                "for a gated or private model, accept its terms and run `hf auth login`."
            ) from None
        if any(file for pattern in weights for file in path.glob(pattern)):
            break
    return path
