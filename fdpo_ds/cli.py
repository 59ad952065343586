"""The `fdpo` command. Settings are checked before anything heavy is imported."""

import io
import logging
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from fdpo_ds import cluster, libraries, shipped, trl_config
from fdpo_ds.data.settings import DataSettings
from fdpo_ds.demo import MODEL, as_demo
from fdpo_ds.doctor.settings import DoctorSettings
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.settings import DataCommandSettings, DryRunSettings, ScoreSettings, TrainSettings
from fdpo_ds.errors import MEMORY_ADVICE, UserError, first_line
from fdpo_ds.evaluation.settings import BENCHMARKS
from fdpo_ds.flags import Parser, UnknownFlagError, add_flags, read_flags, shield_values
from fdpo_ds.model.settings import MergeSettings
from fdpo_ds.objective.settings import DivergenceSettings, SimplexSettings
from fdpo_ds.schema import POSITIONAL, Settings
from fdpo_ds.study.settings import StudySettings
from fdpo_ds.tracking.settings import ReportSettings, SyncSettings
from fdpo_ds.version import __version__
from fdpo_ds.yaml_files import read_recipe

log = logging.getLogger("fdpo_ds")


def _ranks(settings: DryRunSettings) -> int:
    return settings.world_size if settings.dry_run else int(os.environ.get("WORLD_SIZE", "1"))


def _train(settings: TrainSettings) -> None:
    # Here as well as in the run, so that a contradiction shows at once, and the file wins over the demo's defaults.
    file = DeepSpeedFile.read(settings.deepspeed)
    file.check_clipping(settings)
    settings = file.reconcile(settings, _ranks(settings))
    if settings.needs_clipping and not settings.max_grad_norm:
        log.warning("Gradients are not clipped, so one pair far from the reference can destroy this run.")
    if settings.model_name_or_path is None and not settings.dataset_name:
        log.info("No model and no data were given, so this is the demo: %s on a small bundled set of pairs.", MODEL)
        settings = as_demo(settings)
    _require(settings, "model_name_or_path", "dataset_name")
    if settings.dry_run:
        _lazily("engine.dry_run", "dry_run")(settings)
        return
    if settings.full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cluster.StopSignal.listen()
    _lazily("engine.train", "train")(settings)


def _score(settings: ScoreSettings) -> None:
    _require(settings, "model_name_or_path", "dataset_name")
    _check_output(settings.output, ".parquet", settings)
    cluster.StopSignal.listen()
    _lazily("engine.score", "score")(settings)


def _data(settings: DataCommandSettings) -> None:
    _require(settings, "model_name_or_path", "dataset_name")
    if settings.output:
        _check_output(settings.output, ".jsonl", settings)
    from fdpo_ds.data import preview
    from fdpo_ds.data.prepare import load_pairs
    from fdpo_ds.model.files import find_model

    tokenizer = find_model(settings.model_name_or_path or "", settings, with_weights=False).load_tokenizer()
    data = load_pairs(settings, settings.dataset_train_split, tokenizer)
    print(preview.describe(data, tokenizer, settings.samples))
    if settings.output:
        preview.write_ids(data.pairs, settings.output)
    data.checked(", ".join(settings.dataset_name), settings.max_skipped_share)


def _merge(settings: MergeSettings) -> None:
    _require(settings, "model_name_or_path")
    _lazily("model.merge", "merge")(settings)


def _check_output(file: Path, ending: str, settings: DataSettings) -> None:
    if file.suffix != ending:
        raise UserError(f"--output {file} must end in {ending}.")
    inputs = [Path(name).expanduser() for name in (*settings.dataset_name, settings.dataset_train_split)]
    if file.exists() and any(file.resolve().is_relative_to(path.resolve()) or file.match(str(path)) for path in inputs):
        raise UserError(f"--output {file} would overwrite the data. Choose another name.")


def _lazily(module: str, function: str) -> Callable[[Any], None]:
    return lambda settings: getattr(import_module(f"fdpo_ds.{module}"), function)(settings)


COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "train": (TrainSettings, _train),
    "doctor": (DoctorSettings, _lazily("doctor.command", "doctor")),
    "score": (ScoreSettings, _score),
    "data": (DataCommandSettings, _data),
    "merge": (MergeSettings, _merge),
    **{f"eval {name}": (own, _lazily("evaluation.command", "evaluate")) for name, own in BENCHMARKS.items()},
    "study": (StudySettings, _lazily("study.command", "study")),
    "sync": (SyncSettings, _lazily("tracking.mlflow_mirror", "sync")),
    "report": (ReportSettings, _lazily("tracking.report", "report")),
    "divergence": (DivergenceSettings, _lazily("analysis", "divergence")),
    "simplex": (SimplexSettings, _lazily("analysis", "simplex")),
}


def _require(settings: Settings, *names: str) -> None:
    for name in names:
        if not getattr(settings, name):
            raise UserError(f"--{name} is required.")


def _parser() -> Parser:
    parser = Parser(prog="fdpo", description="Fast f-divergence DPO under DeepSpeed.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    benchmarks = None
    for name, (settings, _run) in COMMANDS.items():
        group, _, word = name.rpartition(" ")
        if group and benchmarks is None:
            evaluation = commands.add_parser(group, help="Validation win rate, AlpacaEval 2 or MT-Bench.")
            benchmarks = evaluation.add_subparsers(metavar="BENCHMARK", required=True)
        positional = "".join(
            f"{key.upper()} " for key, field in settings.model_fields.items() if POSITIONAL in field.metadata
        )
        usage, about = f"%(prog)s {positional}[--config YAML] [--SETTING VALUE ...]", settings.__doc__
        siblings = benchmarks if group and benchmarks else commands
        command = siblings.add_parser(word, help=about, description=about, usage=usage, allow_abbrev=False)
        command.set_defaults(command=name)
        if settings is TrainSettings:
            command.add_argument("--trl_config", metavar="YAML", help="A file for `trl dpo`, with TRL's defaults.")
        add_flags(command, settings)
    commands.add_parser("deepspeed", help="The deepspeed launcher, passing formulas and HF_* variables to other nodes.")
    return parser


def _read_settings(kind: type[Settings], arguments: Namespace, unknown: list[str]) -> Settings:
    try:
        flagged, of_trl = read_flags(kind, arguments, unknown), getattr(arguments, "trl_config", None)
    except UnknownFlagError as error:
        if kind is TrainSettings and trl_config.is_trl_key(error.flag.removeprefix("--")):
            raise UserError(
                f"There is no setting {error.flag}. TRL's own keys are read from a file, given as --trl_config."
            ) from None
        raise
    if of_trl and arguments.config:
        raise UserError("Give --config or --trl_config, not both.")
    if not (name := of_trl or arguments.config):
        return kind.parse(flagged)
    values = read_recipe(shipped.find(Path(name).expanduser(), "recipes"))
    if kind is TrainSettings and "grid" in values:
        raise UserError(f"{name} is a study. Run it with `fdpo study {name}`.")
    if of_trl:
        return _read_as_trl(values, flagged, name)
    if kind is TrainSettings:
        trl_config.refuse_trl_keys(values, name, "pass the file as --trl_config, to have TRL's (DPO on all weights)")
        if "divergence" not in values | flagged:
            log.info("%s names no divergence. If it is a file for TRL, pass it as --trl_config.", name)
    return kind.parse(values | flagged, f"With {name}: ")


def _read_as_trl(values: dict[str, Any], flagged: dict[str, Any], name: str) -> TrainSettings:
    planned = {key: value for key, value in (values | flagged).items() if key in DryRunSettings.model_fields}
    file = DeepSpeedFile.read((values | flagged).get("deepspeed"))
    own = trl_config.from_trl(values, _ranks(DryRunSettings.parse(planned)), file, name)
    settings = TrainSettings.parse(own | flagged, f"With {name}: ")
    if not settings.max_grad_norm and "max_grad_norm" not in flagged:
        settings.refuse_unclipped(f"{name}: max_grad_norm: 0")
    return settings


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Batch jobs often run in an ASCII locale, and messages hold β and ×.
        sys.stdout.reconfigure(errors="backslashreplace")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["deepspeed"]:
        # Its arguments are the launcher's, and pass through untouched.
        log.setLevel(logging.INFO)
        _lazily("engine.launcher", "launch")(words[1:])
        return
    try:
        arguments, unknown = _parser().parse_known_args(shield_values(words))
        if arguments.command in ("train", "score"):
            cluster.adopt_slurm_ranks()
        libraries.quieten()
        libraries.tune_memory()
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        settings, run = COMMANDS[arguments.command]
        run(_read_settings(settings, arguments, unknown))
    except cluster.Stopped:
        log.info("Stopped on a signal, with nothing lost. The same command continues from here.")
        if os.environ.get("RANK", "0") == "0":
            cluster.requeue_if_asked()
        _leave_together()
        code = cluster.INTERRUPTED_EXIT_CODE if cluster.StopSignal.was_ctrl_c() else cluster.STOPPED_EXIT_CODE
        raise SystemExit(code) from None
    except (UserError, OSError) as error:
        _fail(f"Error: {error}", 2)
    except KeyboardInterrupt:
        _fail("Interrupted.", cluster.INTERRUPTED_EXIT_CODE)
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":
            _fail(f"Error: {first_line(error).partition(' GPU ')[0]} {MEMORY_ADVICE}", 2)
        _fail(f"Rank {os.environ.get('RANK', '0')} failed:\n{traceback.format_exc()}", 1)
    _leave_together()


def _leave_together() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        import_module("fdpo_ds.engine.shutdown").leave_together()


def _fail(message: str, code: int) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        # An orderly exit would wait for collectives that the other ranks may never join.
        sys.stdout.flush()
        os._exit(code)
    raise SystemExit(code) from None
