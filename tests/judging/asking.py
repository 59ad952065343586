"""Opening a chat judge, and asking it about bare prompts."""

from fdpo_ds.data.messages import turn
from fdpo_ds.judging.judge import Case, VerdictFormat
from fdpo_ds.judging.lookup import open_judge
from fdpo_ds.judging.settings import JudgingSettings

PROMPTS = [[turn("user", str(number))] for number in range(40)]
KEY = "sk-made-up-for-this-test"


def judge(service=None, **settings):
    own = {"judge": "j", "judge_url": service.url} if service else {}
    return open_judge(JudgingSettings.parse(own | settings))


def choose(own, prompts=PROMPTS, labels=("m", "M"), temperature=1, **options):
    cases = [Case("", ("one", "other"), prompt) for prompt in prompts]
    return own.compare(cases, VerdictFormat(labels, temperature, **options))


def rate(own, prompts):
    return own.rate([Case("", ("one",), prompt) for prompt in prompts])
