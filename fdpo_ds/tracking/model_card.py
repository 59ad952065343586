"""The README.md that goes with a trained model."""

from typing import Any

import yaml

_NOT_OF_THE_RECIPE = {"output_dir", "run_name", "cache_dir", "report_to", "deepspeed"}


def model_card(record: dict[str, Any], base_model: str, is_adapter: bool) -> str:
    """From run.json's content."""
    facts = record["facts"]
    recipe = {
        name: value
        for name, value in record["settings"].items()
        if name not in _NOT_OF_THE_RECIPE and value not in (None, [], {})
    }
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["fdpo_ds", "dpo"],
    }
    # The hub refuses a card whose base model is not one of its names.
    header |= {} if base_model.startswith("/") else {"base_model": base_model}
    usage = (
        "Prompt it through its chat template."
        if facts["train_prompt_format"] == "chat"
        else "It was trained on plain text, with no chat template."
    )
    # Indented, not fenced, so that no value can end the block.
    recipe_text = "".join(
        f"    {line}\n" for line in yaml.safe_dump(recipe | {"dtype": facts["dtype"]}, sort_keys=False).splitlines()
    )
    versions = ", ".join(f"{package} {number}" for package, number in record["versions"].items())
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# Trained with f-divergence DPO\n\n"
        f"{facts['total_steps']:,} steps on {facts['train_pairs']:,} preference pairs. {usage}\n\n"
        f"## Recipe\n\nSave this as a file, and pass it to `fdpo train --config`.\n\n"
        f"{recipe_text}\nVersions: {versions}.\n"
    )
