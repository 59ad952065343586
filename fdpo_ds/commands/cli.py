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

from fdpo_ds import shipped
from fdpo_ds.commands.flags import Parser, UnknownFlagError, add_flags, read_flags, shield_values
from fdpo_ds.commands.settings import DataCommandSettings, ScoreSettings
from fdpo_ds.commands.train import read_as_trl, train
from fdpo_ds.common import cluster, libraries
from fdpo_ds.common.errors import MEMORY_ADVICE, UserError, first_line
from fdpo_ds.common.schema import POSITIONAL, Settings
from fdpo_ds.common.yaml_files import read_recipe
from fdpo_ds.doctor.settings import DoctorSettings
from fdpo_ds.evaluation.settings import BENCHMARKS
from fdpo_ds.model.settings import MergeSettings
from fdpo_ds.objective.settings import DivergenceSettings, SimplexSettings
from fdpo_ds.reports.settings import ReportSettings
from fdpo_ds.runs.settings import SyncSettings
from fdpo_ds.study.settings import StudySettings
from fdpo_ds.training import trl_config
from fdpo_ds.training.settings import TrainSettings
from fdpo_ds.version import __version__

log = logging.getLogger("fdpo_ds")


def _lazily(command: str) -> Callable[[Any], None]:
    """A command is the function of its own name, in the file of that name. Most import torch, so only one is loaded."""
    return lambda settings: getattr(import_module(f"fdpo_ds.commands.{command}"), command)(settings)


COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "train": (TrainSettings, train),
    "doctor": (DoctorSettings, _lazily("doctor")),
    "score": (ScoreSettings, _lazily("score")),
    "data": (DataCommandSettings, _lazily("data")),
    "merge": (MergeSettings, _lazily("merge")),
    **{f"eval {name}": (own, _lazily("evaluate")) for name, own in BENCHMARKS.items()},
    "study": (StudySettings, _lazily("study")),
    "sync": (SyncSettings, _lazily("sync")),
    "report": (ReportSettings, _lazily("report")),
    "divergence": (DivergenceSettings, _lazily("divergence")),
    "simplex": (SimplexSettings, _lazily("simplex")),
}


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
        return read_as_trl(values, flagged, name)
    if kind is TrainSettings:
        trl_config.refuse_trl_keys(values, name, "pass the file as --trl_config, to have TRL's (DPO on all weights)")
        if "divergence" not in values | flagged:
            log.info("%s names no divergence. If it is a file for TRL, pass it as --trl_config.", name)
    return kind.parse(values | flagged, f"With {name}: ")


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Batch jobs often run in an ASCII locale, and messages hold β and ×.
        sys.stdout.reconfigure(errors="backslashreplace")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["deepspeed"]:
        # Its arguments are the launcher's, and pass through untouched.
        log.setLevel(logging.INFO)
        _lazily("launcher")(words[1:])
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
