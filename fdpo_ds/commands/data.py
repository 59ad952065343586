"""`fdpo data`: what a run would train on."""

from fdpo_ds.commands.settings import DataCommandSettings
from fdpo_ds.data import preview
from fdpo_ds.data.prepare import load_pairs
from fdpo_ds.model.files import find_model


def data(settings: DataCommandSettings) -> None:
    tokenizer = find_model(settings.model_name_or_path or "", settings, with_weights=False).load_tokenizer()
    prepared = load_pairs(settings, settings.dataset_train_split, tokenizer)
    print(preview.describe(prepared, tokenizer, settings.samples))
    if settings.output:
        preview.write_ids(prepared.pairs, settings.output)
    prepared.checked(", ".join(settings.dataset_name), settings.max_skipped_share)
