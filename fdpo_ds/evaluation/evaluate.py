"""Running a benchmark: find the models, show the cost, evaluate each, and file the results."""

import logging
import math
import os
from importlib import import_module
from pathlib import Path

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import atomically, file_name, hash_values, unused_path
from fdpo_ds.evaluation.answers import Answerer
from fdpo_ds.evaluation.benchmark import Benchmark, Outcome
from fdpo_ds.evaluation.candidates import Candidate, find_candidates
from fdpo_ds.evaluation.settings import EvalSettings
from fdpo_ds.judging.judge import Judge, tally
from fdpo_ds.reports import result_tables
from fdpo_ds.reports.comparison import Table, group_runs
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.results import RESULT_VERSION, Result, as_text
from fdpo_ds.runs.run import Run

log = logging.getLogger(__name__)

_RESULTS = "results.json"
_OUTPUTS = [_RESULTS, "answers.jsonl", "judgments.jsonl", "model_outputs.json", "annotations.json"]
_OUTPUTS += ["model_answer.jsonl", "model_judgment.jsonl"]


def run_benchmark(settings: EvalSettings) -> list[Table]:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("Start this without a launcher. One process spreads generation over the GPUs that it sees.")
    name, epochs = settings.benchmark, settings.chosen_epochs
    candidates = find_candidates(settings.models, epochs, settings.trust_remote_code) if settings.models else []
    folder = settings.output_dir or _default_folder(settings)
    answerer, judge = Answerer(settings, candidates, folder), Judge(settings) if settings.judge else None
    for candidate in candidates:
        answerer.check(candidate)
    benchmark = _benchmark(settings, candidates, answerer, judge)
    if judge:
        log.info("Judge: %s on %s, at most %s calls.", judge.name, judge.place, f"{benchmark.most_calls:,}")
    elif candidates:
        log.info("No --judge was named, so nothing is judged.")
    if settings.dry_run:
        return []
    folder.mkdir(parents=True, exist_ok=True)

    done: list[tuple[Candidate, Result]] = []
    places: set[Path] = set()
    for outcome in benchmark.outcomes():
        result = _result(name, outcome)
        place = folder if benchmark.models == 1 else _subfolder(folder, result.model, places)
        _write(place, outcome.files | {_RESULTS: as_text(result.as_json())})
        _file_under_run(outcome.candidate, result, settings)
        done.append((outcome.candidate, result))
    series = _series(done)
    tables = result_tables.full_tables(series)
    if benchmark.models > 1:
        everything = {"results": [result.as_json() for _, result in done], "summary": result_tables.summary(series)}
        _write(folder, {_RESULTS: as_text({"format": RESULT_VERSION, "benchmark": name} | everything)})
    if any("category/" in metric for _, result in done for metric in result.metrics):
        from fdpo_ds.reports.result_figures import draw_radar

        draw_radar(series, folder)
    answerer.forget_served()
    log.info("Wrote %s.", folder / _RESULTS)
    return tables


def check_ahead(settings: EvalSettings, run_epochs: float) -> None:
    """Before the runs exist: tests the judge, fetches the benchmark's files, and shows the most calls."""
    judge = Judge(settings) if settings.judge else None
    if settings.recorded:
        _benchmark(settings, [], Answerer(settings, [], Path()), judge)
    epochs = math.ceil(run_epochs) if "all" in settings.chosen_epochs else len(settings.chosen_epochs)
    models = epochs * len(settings.models)
    calls = models * settings.calls_a_prompt * (settings.max_prompts or settings.prompts)
    cost = f"at most {calls:,} calls to {judge.name} on {judge.place}" if judge else "no judge"
    log.info("Then %s, with %s.", settings.benchmark, cost)


def _benchmark(
    settings: EvalSettings, candidates: list[Candidate], answerer: Answerer, judge: Judge | None
) -> Benchmark:
    # Only the one in use is imported: validation needs torch, and recorded judgments do not.
    module = import_module(f"fdpo_ds.evaluation.{settings.benchmark}")
    return getattr(module, settings.benchmark.title().replace("_", ""))(settings, candidates, answerer, judge)


def _default_folder(settings: EvalSettings) -> Path:
    """The same for the same command, so that it can continue."""
    given = settings.given()
    source = next(str(value) for name in ("models", *settings.recorded) if (value := given.get(name)))
    return Path("eval_results", f"{settings.benchmark}-{file_name(source)}-{hash_values(given)[:6]}")


def _subfolder(folder: Path, name: str, taken: set[Path]) -> Path:
    place = folder / file_name(name)
    place = place.with_name(f"{place.name}-{len(taken)}") if place in taken else place
    taken.add(place)
    return place


def _result(benchmark: str, outcome: Outcome) -> Result:
    candidate, judging = outcome.candidate, tally(outcome.judgments) if outcome.judgments else {}
    metrics = outcome.metrics | ({"n_failed": sum(judging["failures"].values())} if judging else {})
    for reason, count in judging.get("failures", {}).items():
        log.warning("%s: %d judgments are unusable and left out: %s.", candidate.name, count, reason)
    return Result(benchmark, candidate.name, candidate.step, candidate.epoch, outcome.protocol, judging, metrics)


def _write(folder: Path, files: dict[str, str]) -> None:
    """Other outputs that are there already are moved aside, since they may have cost money."""
    earlier = [folder / name for name in _OUTPUTS if (folder / name).exists()]
    if any(file.read_bytes() != files.get(file.name, "").encode() for file in earlier):
        aside = unused_path(folder / "earlier")
        aside.mkdir()
        for file in earlier:
            file.rename(aside / file.name)
        log.info("Moved other outputs to %s.", aside)
    for name, text in files.items():
        with atomically(folder / name) as draft:
            draft.write_text(text)


def _file_under_run(candidate: Candidate, result: Result, settings: EvalSettings) -> None:
    if candidate.run is None:
        return
    try:
        result.file_under(RunFolder(candidate.run))
    except OSError as error:
        log.warning("Cannot write to %s (%s), so its reports will lack this result.", candidate.run, error.strerror)
        return
    if settings.report_to == "mlflow" and candidate.record and candidate.record.mlflow_run_id:
        from fdpo_ds.runs.mlflow_mirror import send_results

        send_results(RunFolder(candidate.run), candidate.step)


def _series(done: list[tuple[Candidate, Result]]) -> list[result_tables.Series]:
    """Runs that differ only by seed share a line."""
    runs = {folder: Run.read(folder) for folder in dict.fromkeys(candidate.run for candidate, _ in done) if folder}
    groups = group_runs(list(runs.values()))
    labels = {folder: group.label for folder, run in runs.items() for group in groups if run in group.runs}
    return result_tables.in_series(
        (labels[candidate.run] if candidate.run else candidate.name, one) for candidate, one in done
    )
