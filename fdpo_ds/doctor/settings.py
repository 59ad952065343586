from pydantic import Field

from fdpo_ds.common.schema import Settings


class DoctorSettings(Settings):
    """Check that this machine can train: its versions, its kernels, and a small run that is stopped and resumed."""

    speed: bool = False
    """Also measure pairs a second at the shapes of Llama-3-8B and of Qwen2-0.5B, on one device."""
    as_json: bool = Field(False, alias="json")
    """Print JSON."""
