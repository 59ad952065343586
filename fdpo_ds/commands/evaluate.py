"""`fdpo eval`: one benchmark on one model or several."""

from fdpo_ds.evaluation.evaluate import run_benchmark
from fdpo_ds.evaluation.settings import EvalSettings


def evaluate(settings: EvalSettings) -> None:
    for table in run_benchmark(settings):
        print(f"\n{table.caption}\n{table.as_text()}")
