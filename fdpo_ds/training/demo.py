"""What `fdpo train` runs when it is given no model and no data."""

from pathlib import Path

from fdpo_ds.training.settings import TrainSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DATA = Path(__file__).parent.parent / "data" / "demo"


def as_demo(settings: TrainSettings) -> TrainSettings:
    """Takes a few large steps, so that the model learns something within minutes on a CPU. Flags still win."""
    return settings.with_defaults(
        model_name_or_path=MODEL,
        dataset_name=str(_DATA / "train.jsonl"),
        dataset_test_split=None if settings.validation_size else str(_DATA / "test.jsonl"),
        learning_rate=3e-5,
        beta=0.1,
        global_batch_size=8,
        num_train_epochs=2,
    )
