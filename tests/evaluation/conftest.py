import json
import shutil
from pathlib import Path

import pytest

from fdpo_ds import cli
from tests import tiny
from tests.evaluation.service import Service
from tests.ranks import flags


@pytest.fixture
def service():
    with Service() as running:
        yield running
        running.shutdown()


@pytest.fixture
def evaluate():
    """Runs `fdpo eval` in this process, and returns results.json."""

    def run(benchmark, *models, output_dir="out", **settings):
        cli.main(["eval", benchmark, *map(str, models), *flags(output_dir=output_dir, **settings)])
        return json.loads(Path(output_dir, "results.json").read_text())

    return run


@pytest.fixture
def refused(evaluate, capsys):
    """The same for a command that must fail. Returns its error."""

    def run(*words, **settings):
        with pytest.raises(SystemExit, match="2"):
            evaluate(*words, **settings)
        return capsys.readouterr().err

    return run


@pytest.fixture(scope="session")
def alpaca_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alpaca")
    for name in ("alpaca_eval_gpt4_baseline.json.gz", "alpaca_eval_clf.txt", "df_gamed.standin.csv"):
        shutil.copy(tiny.shared_data(f"alpaca_eval/{name}"), folder / name.replace(".standin", ""))
    return folder


@pytest.fixture
def mt_bench_dir(tmp_path):
    """Three made-up questions in FastChat's layout."""
    folder = tmp_path / "fastchat"
    (folder / "mt_bench/reference_answer").mkdir(parents=True)
    questions = [
        {"question_id": number, "category": category, "turns": [f"the cat {number}", "and then"]}
        for number, category in enumerate(["writing", "math", "stem"])
    ]
    tiny.write_jsonl(folder / "mt_bench/question.jsonl", questions)
    reference = {"question_id": 1, "choices": [{"turns": ["one", "two"]}]}
    tiny.write_jsonl(folder / "mt_bench/reference_answer/gpt-4.jsonl", [reference])
    templates = {"v1": "{question}|{answer}", "v1-multi-turn": "{question_2}|{answer_2}"}
    templates |= {f"math-{name}": text + "|{ref_answer_1}" for name, text in templates.items()}
    rows = [
        {"name": f"single-{name}", "system_prompt": "Grade.", "prompt_template": text}
        for name, text in templates.items()
    ]
    tiny.write_jsonl(folder / "judge_prompts.jsonl", rows)
    return folder
