"""Made the files under v1/, which are never edited. A release that changes a format adds a folder of its own.

In a checkout of commit 87e6c42: PYTHONPATH=. python PATH/TO/write.py NEW_FOLDER
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import yaml

from fdpo_ds import PreferenceEngine
from tests import tiny
from tests.evaluation.service import Service, said
from tests.ranks import fdpo, flags, on_ranks, run_commands

TRAINING = {
    "model_name_or_path": "model",
    "dataset_name": "pairs.jsonl",
    "cache_dir": "cache",
    "validation_size": 4,
    "drop_highest_ches": 0.2,
    "global_batch_size": 4,
    "num_train_epochs": 3,
    "learning_rate": 0.02,
    "adam_epsilon": 1e-5,
    "beta": 0.1,
    "lora_r": 2,
}
STUDY = {
    "train": TRAINING | {"num_train_epochs": 1},
    "grid": {"seed": [1, 2]},
    "evaluations": [{"benchmark": "validation", "max_new_tokens": 6}],
}
JUDGING = {"epochs": "final", "max_new_tokens": 6, "judge": "judge", "cache_dir": "cache", "output_dir": "evaluated"}


def _conversations():
    for number, record in enumerate(tiny.records(20)):
        rejected = record["chosen" if number == 5 else "rejected"]
        turns = {"prompt": ("user", record["prompt"]), "chosen": ("assistant", record["chosen"])}
        turns["rejected"] = ("assistant", rejected)
        yield {name: [{"role": role, "content": text.strip()}] for name, (role, text) in turns.items()}


def _prefer_the_shorter(request):
    text = request["messages"][0]["content"]
    first, second = (len(text.partition(f"<response_{side}>")[2].partition("</response_")[0]) for side in "AB")
    return said("A", {"A": -0.1, "B": -2.4}) if first < second else said("B", {"A": -2.4, "B": -0.1})


def _make_paths_relative():
    for file in Path().rglob("*"):
        if file.suffix in (".json", ".jsonl", ".md", ".yaml"):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", "").replace(str(Path.cwd()), "."))


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    os.environ |= {"FDPO_TEST_NO_FIGURES": "1", "OMP_NUM_THREADS": "1"}
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny.save_model(Path("model"), tie_word_embeddings=True, initializer_range=0.3, **shape)
    tiny.write_jsonl(Path("pairs.jsonl"), _conversations())
    # Its place in that commit.
    from tests.engine.test_resume import interrupt

    interrupt(TRAINING, call=5, fault=signal.SIGUSR1, at=(PreferenceEngine, "train_step"))
    fdpo("train", output_dir="finished", **TRAINING)

    # An adapter's stored answers go by its files, which name its base, so paths change before it is evaluated.
    for evaluations in ([], STUDY["evaluations"]):
        Path("study.yaml").write_text(yaml.safe_dump(STUDY | {"evaluations": evaluations}))
        on_ranks(1, run_commands, [["study", "study.yaml", "--output_dir", "study"]])
        _make_paths_relative()
    with Service() as service:
        service.reply = _prefer_the_shorter
        on_ranks(1, run_commands, [["eval", "validation", "finished", *flags(judge_url=service.url, **JUDGING)]])
        service.shutdown()
    _make_paths_relative()

    # What can be made again is left out.
    for pattern in ("cache/pairs", "cache/reference", "mlruns", "mlflow.db*", "**/report", "**/.lock", "study/logs"):
        for path in list(Path().glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
