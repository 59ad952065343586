from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, Json, model_validator

from fdpo_ds.common.schema import CacheSettings, Effect, Settings


def _as_list(value: Any) -> Any:
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


Words = Annotated[list[str], BeforeValidator(_as_list)]


class LayoutSettings(Settings):
    """Columns"""

    prompt_columns: Words = Field([])
    """The columns that make up the prompt, joined by blank lines. Default: recognised by name."""
    chosen_column: str | None = None
    """The column of the chosen response. Default: recognised by name."""
    rejected_column: str | None = None
    """The column of the rejected response."""
    response_columns: Words = Field([])
    """Two columns of responses. label_column says which one is chosen."""
    label_column: str | None = None
    """The column that says which of response_columns is chosen. Ties are skipped."""
    label_values: Words = Field([])
    """The label that chooses the first response, then the second's, then any for ties. Numeric labels need this."""
    ignore_columns: Words = Field([])
    """Columns to leave out even though they look like part of the prompt."""


# Every setting that can change the tokens belongs here or in LayoutSettings: this group is the token cache's key.
class TokenSettings(LayoutSettings):
    """Tokens"""

    wrap_as_chat: bool = False
    """Put plain text through the chat template, as a user's message and the assistant's reply."""
    chat_template_kwargs: dict[str, Any] | Json[dict[str, Any]] = Field({})
    """Arguments for the chat template, as JSON. A row's own chat_template_kwargs take precedence."""
    # A run is compared by its tokens' fingerprint, which covers the date wherever a template prints it.
    chat_template_date: Annotated[date | None, Effect.EXECUTION] = None
    """The date for a template that prints today's, as 2026-01-31. Default: the day the cache first needed one."""
    max_length: int = Field(2048, ge=4)
    """The maximum number of tokens in a prompt and one response together."""


class DataSettings(TokenSettings, CacheSettings):
    """Data"""

    dataset_name: Annotated[Words, Effect.CONTENT] = Field([])
    """A hub data set, a folder, or one or more JSONL, JSON, Parquet, CSV or TSV files, gzipped or not."""
    dataset_config: Annotated[str | None, Effect.CONTENT] = None
    """The hub data set's configuration."""
    dataset_train_split: Annotated[str, Effect.CONTENT] = "train"
    """The split to use. Slices work: train[:1000], train[:90%]. Plain files form the split train."""
    max_skipped_share: Annotated[float, Effect.EXECUTION] = Field(0.5, ge=0, le=1)
    """Stop if more than this share of the rows is unusable. Ties do not count."""


class HoldoutSettings(Settings):
    """Validation data"""

    dataset_test_split: Annotated[str | None, Effect.CONTENT] = None
    """The validation split, a slice or a file. Default in training: test if eval_steps is set, else none."""
    validation_size: float | None = Field(None, gt=0)
    """Hold out this many training pairs for validation or, if under 1, this share. A prompt's pairs stay together."""

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.validation_size and self.dataset_test_split:
            raise ValueError("Give --validation_size or --dataset_test_split, not both")
        return self


class PreviewSettings(Settings):
    """Preview"""

    samples: int = Field(2, ge=0)
    """The number of pairs to show."""
    output: Path | None = None
    """A JSONL file for every pair's row, prompt_ids, chosen_ids and rejected_ids."""
