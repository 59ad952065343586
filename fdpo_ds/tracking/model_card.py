"""The README.md that goes with a trained model."""

from typing import Any

import yaml


def model_card(record: dict[str, Any], base_model: str, is_adapter: bool, verdict: str | None) -> str:
    """From run.json's content, and what `health.verdict` makes of the run."""
    facts = record["facts"]
    sources = {"model_name_or_path", "ref_model_name_or_path", "dataset_name", "dataset_config", "trust_remote_code"}
    names = sources | {"dataset_train_split", "dataset_test_split", "chat_template_path", *record["identity"]}
    recipe = {
        name: value for name, value in record["settings"].items() if name in names and value not in (None, [], {})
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
    warning = f"**This run {verdict}**\n\n" if verdict else ""
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# Trained with f-divergence DPO\n\n{warning}"
        f"{facts['total_steps']:,} steps on {facts['train_pairs']:,} preference pairs. {usage}\n\n"
        f"## Recipe\n\nSave this as a file, and pass it to `fdpo train --config`.\n\n"
        f"{recipe_text}\nVersions: {versions}.\n"
    )
