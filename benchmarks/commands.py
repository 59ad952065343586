"""Each command's time on a usual input and on ten times that: python benchmarks/commands.py [COMMAND ...]

The model has next to no arithmetic and the judge replies at once, so what is timed is the program around them.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkout  # noqa: F401
import numpy as np

from fdpo_ds.doctor import workloads

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.evaluation.service import Service, said

COMMANDS = {
    "data": "data --model_name_or_path model --dataset_name pairs.jsonl",
    "score": "score --model_name_or_path model --dataset_name pairs.jsonl --output scores.parquet",
    "train": "train --model_name_or_path model --dataset_name pairs.jsonl --validation_size 0.1 --output_dir run",
    "merge": "merge --model_name_or_path run/final --output_dir merged",
    "validation": "eval validation run --max_new_tokens 16 --max_prompts 1000 --judge j --judge_url {url}",
    "sync": "sync run",
    "alpaca_eval": "eval alpaca_eval --model_outputs outputs.json --data_dir . --judge j --judge_url {url}",
    "alpaca_eval again": "eval alpaca_eval --model_outputs outputs.json --data_dir . --judge j --judge_url {url}",
    "mt_bench": "eval mt_bench --judgments judgments.jsonl --data_dir .",
    "study": "study study.yaml --dry_run",
}


def write_inputs(folder: Path, scale: int) -> None:
    rng = np.random.default_rng(0)
    workloads.write_model("thin", folder / "model")
    workloads.write_records(workloads.draw_records("thin", 500 * scale), folder / "pairs.jsonl")

    def answers(name: str) -> list[dict[str, str]]:
        return [
            {"instruction": f"q{i}", "output": name * rng.integers(200, 2000), "generator": name} for i in range(805)
        ]

    (folder / "alpaca_eval_gpt4_baseline.json").write_text(json.dumps(answers("b")))
    (folder / "outputs.json").write_text(json.dumps([row for model in range(scale) for row in answers(str(model))]))
    (folder / "alpaca_eval_clf.txt").write_text("<|im_start|>user\n{instruction} {output_1} {output_2}<|im_end|>")
    gamed = "".join(f"{i},{rng.normal()},{rng.normal()},False,{rng.random()}\n" for i in range(805))
    (folder / "df_gamed.csv").write_text(
        f"index,std_delta_len,instruction_difficulty,not_gamed_baseline,preference\n{gamed}"
    )
    questions = [{"question_id": i, "category": f"c{i // 10}", "turns": ["a", "b"]} for i in range(80)]
    workloads.write_records(questions, folder / "question.jsonl")
    marks = [
        {"question_id": i // 2, "turn": 1 + i % 2, "model": str(model), "judge": ["j", "p"], "score": 1 + i % 10}
        for model in range(scale)
        for i in range(160)
    ]
    workloads.write_records(marks, folder / "judgments.jsonl")
    study = {
        "config": "tldr_llama3_8b",
        "grid": {"divergence": ["dpo", "chipo", "squaredpo"], "seed": [*range(10 * scale)]},
    }
    (folder / "study.yaml").write_text(json.dumps(study))


def seconds(command: str, folder: Path) -> float:
    words = [sys.executable, "-m", "fdpo_ds", *command.split()]
    started = time.perf_counter()
    done = subprocess.run(["env", "FDPO_CACHE=cache", *words], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def main(scratch: Path) -> None:
    service = Service()
    service.reply = lambda request: said("m", {"m": -1, "M": -2, "A": -1, "B": -2})
    for scale in (1, 10):
        write_inputs(scratch / str(scale), scale)
    for name in sys.argv[1:] or COMMANDS:
        small, large = (seconds(COMMANDS[name].format(url=service.url), scratch / str(scale)) for scale in (1, 10))
        print(f"{name:20}{small:8.1f} s{large:8.1f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
