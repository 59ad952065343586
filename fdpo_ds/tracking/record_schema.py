"""What readers of run.json and its side records rely on. Other keys pass through, in their order."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveInt


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, protected_namespaces=())


def _checked_as(schema: type[_Strict], may_be_empty: bool = False) -> AfterValidator:
    def check(values: dict[str, Any]) -> dict[str, Any]:
        if values or not may_be_empty:
            schema.model_validate(values)
        return values

    return AfterValidator(check)


class _Settings(_Strict):
    model_name_or_path: str
    ref_model_name_or_path: str | None
    dataset_name: list[str]
    dataset_train_split: str
    dataset_test_split: str | None
    divergence: str
    f_alpha_divergence_coef: float
    beta: float
    learning_rate: float
    seed: int
    run_name: str | None


class _Facts(_Strict):
    world_size: PositiveInt
    dtype: str
    total_steps: PositiveInt
    steps_per_epoch: PositiveInt
    generator_argmin: float | None
    reference_fingerprint: str
    reference_is_initial_model: bool
    train_pairs: PositiveInt
    train_fingerprint: str
    train_prompt_format: str


class _Identity(_Strict):
    dtype: str
    track_pairs: int | None


class _Record(_Strict):
    identity: Annotated[dict[str, Any], _checked_as(_Identity)]
    settings: Annotated[dict[str, Any], _checked_as(_Settings)]
    facts: Annotated[dict[str, Any], _checked_as(_Facts, may_be_empty=True)]
    """Empty until training starts."""
    versions: dict[str, str]
    mlflow_run_id: str | None
    working_dir: str = "."
    given: list[str] = []
    rows: dict[str, str] = {}
    failure: str | None = None


class _Step(_Strict):
    step: PositiveInt


class _Displaced(_Strict):
    step: int
    row: int
    chosen_logratio: float
    rejected_logratio: float
    prompt: str
    chosen: str
    rejected: str


class _Skipped(_Strict):
    split: str
    row: int
    reason: str


Record = Annotated[dict[str, Any], _checked_as(_Record)]
StepLine = Annotated[dict[str, int | float | None], _checked_as(_Step)]
DisplacedLine = Annotated[dict[str, Any], _checked_as(_Displaced)]
SkippedLine = Annotated[dict[str, Any], _checked_as(_Skipped)]
