"""Finds the judge that --judge names. This is the only place that knows the kinds of judges."""

from fdpo_ds.common.errors import UserError
from fdpo_ds.judging.chat_judge import ChatJudge
from fdpo_ds.judging.judge import Judge
from fdpo_ds.judging.settings import JudgingSettings
from fdpo_ds.model.files import find_model
from fdpo_ds.model.settings import ModelSettings


def open_judge(settings: JudgingSettings) -> Judge | None:
    """The imports are inside, because a served judge needs no torch and a local one needs no OpenAI client."""
    if not (name := settings.judge):
        return None
    stores = settings.cache_dir / "judgments"
    if settings.judge_url:
        from fdpo_ds.generation.endpoint import Endpoint
        from fdpo_ds.generation.server import ServedModel

        endpoint = Endpoint(settings.judge_url, "JUDGE_API_KEY", settings)
        listed = endpoint.models()
        # A server with one model may answer to any name, so the store is keyed by what it has loaded.
        loaded = listed.get(name) or (next(iter(listed.values())) if len(listed) == 1 else name)
        return ChatJudge(ServedModel(endpoint, name, loaded, stores), settings)
    try:
        files = find_model(name, ModelSettings(trust_remote_code=settings.trust_remote_code))
    except UserError as error:
        raise UserError(f"--judge: {error} For a model behind an API, give --judge_url too.") from None
    from fdpo_ds.judging.local import LocalJudgeModel

    if not (tokenizer := files.load_tokenizer()).chat_template:
        raise UserError(f"--judge {name} has no chat template. Choose an instruction-tuned model.")
    return ChatJudge(LocalJudgeModel(files, tokenizer, name, stores, settings), settings)
