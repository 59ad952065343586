"""The README.md that goes with a trained model."""

from textwrap import indent

import yaml

from fdpo_ds.common.schema import Effect
from fdpo_ds.objective.settings import objective_name
from fdpo_ds.runs.record import Record
from fdpo_ds.training.settings import TrainSettings


def model_card(record: Record, base_model: str, is_adapter: bool, verdict: str | None) -> str:
    """`verdict` is what `health.verdict` makes of the run."""
    facts = record.measured
    names = {*TrainSettings.names_with(Effect.CONTENT), *record.identity}
    recipe = {name: value for name, value in record.settings.items() if name in names and value not in (None, [], {})}
    library = "peft" if is_adapter else "transformers"
    header = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["fdpo_ds", "dpo"]}
    # The hub refuses a card whose base model is not one of its names.
    header |= {} if base_model.startswith("/") else {"base_model": base_model}
    is_chat = facts.train_prompt_format == "chat"
    usage = "Prompt it through its chat template." if is_chat else "It was trained on plain text, with no template."
    # Indented, not fenced, so that no value can end the block.
    recipe_text = indent(yaml.safe_dump(recipe | {"dtype": facts.dtype}, sort_keys=False), "    ", lambda _: True)
    versions = ", ".join(f"{package} {number}" for package, number in record.versions.items())
    warning = f"**This run {verdict}**\n\n" if verdict else ""
    own = [f"`{name}`" for name in record.loss_types if ":" in name]
    needs = f" It needs the code of {' and '.join(own)}, which is not included." if own else ""
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# Trained with `{objective_name(record.settings)}`\n\n{warning}"
        f"{facts.total_steps:,} steps on {facts.train_pairs:,} preference pairs. {usage}\n\n"
        f"## Recipe\n\nSave this as a file, and pass it to `fdpo train --config`.{needs}\n\n"
        f"{recipe_text}\nVersions: {versions}.\n"
    )
