"""A small made-up benchmark in AlpacaEval's layout, and a model's annotations on it."""

import csv
import json
from pathlib import Path

import numpy as np
from scipy.special import expit

COUNT = 60
_RNG = np.random.default_rng(0)
BASELINE = [
    {"dataset": "made up", "instruction": f"the cat {number}", "output": "b" * length, "generator": "baseline"}
    for number, length in enumerate(_RNG.integers(30, 60, COUNT))
]
DIFFICULTY = _RNG.normal(size=COUNT)
GAMED = [
    {
        "index": index,
        "std_delta_len": gap,
        "instruction_difficulty": DIFFICULTY[index],
        "not_gamed_baseline": False,
        "preference": expit(-np.tanh(gap) - DIFFICULTY[index]),
    }
    for mean in (-1, 1)
    for index, gap in enumerate(_RNG.normal(mean, 1, COUNT))
]
PROMPT = (
    "<|im_start|>system\nPick one.\n<|im_end|>\n<|im_start|>user\n{instruction}|{output_1}|{output_2}\n<|im_end|>\n"
)


def write(folder):
    (folder / "alpaca_eval_gpt4_baseline.json").write_text(json.dumps(BASELINE))
    (folder / "alpaca_eval_clf.txt").write_text(PROMPT)
    with (folder / "df_gamed.csv").open("w", newline="") as stream:
        writer = csv.DictWriter(stream, GAMED[0])
        writer.writeheader()
        writer.writerows(GAMED)
    return folder


def annotations():
    """Of a wordy model, by a judge that likes length. At equal lengths, the model would lose more often than not."""
    rng = np.random.default_rng(1)
    extra = rng.integers(-10, 40, COUNT)
    wins = expit(2 * np.tanh(extra / extra.std()) - DIFFICULTY - 0.5 + rng.normal(0, 0.3, COUNT))
    return [
        {
            "instruction": row["instruction"],
            "output_1": row["output"],
            "output_2": "w" * (len(row["output"]) + more),
            "generator_2": "wordy",
            "annotator": "made up",
            "preference": 1 + win,
        }
        for row, more, win in zip(BASELINE, extra.tolist(), wins.tolist(), strict=True)
    ]


def saved(rows, name="rows.json"):
    Path(name).write_text(json.dumps(rows))
    return name
