"""`fdpo merge`: an adapter and its base as one safetensors model."""

import logging

import torch

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import refuse_to_overwrite
from fdpo_ds.model.files import find_model
from fdpo_ds.model.loading import load_model
from fdpo_ds.model.saving import new_model_folder, refuse_non_finite, save_tokenizer
from fdpo_ds.model.settings import MergeSettings

log = logging.getLogger(__name__)


def merge(settings: MergeSettings) -> None:
    refuse_to_overwrite(settings.output_dir)
    files = find_model(settings.model_name_or_path or "", settings)
    if files.adapter is None:
        raise UserError(f"{settings.model_name_or_path} is a whole model already. Give an adapter, such as RUN/final.")
    files.check_weights()
    tokenizer, adapted = files.load_tokenizer(), load_model(files, torch.float32)
    base = adapted.get_base_model()
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    if base.config.tie_word_embeddings and any(list(end.children()) for end in ends):
        # Only one of the two was adapted, and merging into a shared weight would change both.
        head = getattr(ends[1], "base_layer", None) or getattr(ends[1], "original_module", ends[1])
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        base.config.tie_word_embeddings = False
    model = adapted.merge_and_unload().to(getattr(torch, settings.dtype))
    refuse_non_finite(model.named_parameters(), settings.output_dir)
    with new_model_folder(settings.output_dir) as staged:
        model.save_pretrained(staged)
        save_tokenizer(tokenizer, model, staged)
        if (card := files.adapter / "README.md").exists():
            text = card.read_bytes().replace(b"library_name: peft", b"library_name: transformers")
            (staged / card.name).write_bytes(text)
    log.info("Wrote %s.", settings.output_dir)
