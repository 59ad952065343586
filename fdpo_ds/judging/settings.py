from typing import Annotated

from pydantic import Field, PositiveInt

from fdpo_ds.common.schema import SECRET, Settings
from fdpo_ds.generation.settings import Url


class JudgeSettings(Settings):
    """Judge"""

    judge: str | None = None
    """A model at judge_url or, without that, a hub model or folder to run in process. Default: no judge."""
    judge_url: Annotated[Url | None, SECRET] = None
    """An OpenAI-compatible endpoint. Its key is $JUDGE_API_KEY, or $OPENAI_API_KEY for https://api.openai.com/v1."""
    judge_max_tokens: PositiveInt | None = None
    """The longest reply of a judge, with its reasoning. Default: the server's own limit, or 8192 in process."""
    max_failed_share: float = Field(0.05, ge=0, lt=1)
    """Stop with an error if more than this share of one model's judgments is unusable."""
    concurrency: int = Field(16, ge=1, le=1000)
    """Requests in flight to a server."""
    request_timeout: float = Field(300, gt=0)
    """Seconds to wait for one whole reply."""
    max_retries: int = Field(8, ge=0)
    """Further tries after a rate limit, a time-out or a server's error."""
