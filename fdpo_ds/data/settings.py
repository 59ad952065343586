from pydantic import Field

from fdpo_ds.schema import CacheSettings


class DataSettings(CacheSettings):
    """Data"""

    dataset_name: str | None = None
    """A hub data set, a folder, or a JSONL, JSON or Parquet file, gzipped or not."""
    dataset_config: str | None = None
    """The hub data set's configuration."""
    dataset_train_split: str = "train"
    """The split to use. Slices work: train[:1000], train[:90%]. A single file is the split train."""
    max_length: int = Field(2048, ge=2)
    """The most tokens in a prompt and one response. A longer response loses its end."""
