"""The `fdpo` command. Settings are checked before anything heavy is imported."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from fdpo_ds import __version__
from fdpo_ds.data.settings import DataSettings
from fdpo_ds.demo import MODEL, as_demo
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.settings import DataCommandSettings, ScoreSettings, TrainSettings
from fdpo_ds.errors import UserError
from fdpo_ds.flags import Parser, add_flags, read_settings, shield_values
from fdpo_ds.model.settings import MergeSettings
from fdpo_ds.objective.settings import DivergenceSettings, SimplexSettings
from fdpo_ds.schema import POSITIONAL, Settings
from fdpo_ds.tracking.settings import ReportSettings

log = logging.getLogger("fdpo_ds")


def _train(settings: TrainSettings) -> None:
    # Here as well as in the run, so that a contradiction shows at once, and the file wins over the demo's defaults.
    settings = DeepSpeedFile.read(settings.deepspeed).reconcile(settings, int(os.environ.get("WORLD_SIZE", "1")))
    if settings.model_name_or_path is None and not settings.dataset_name:
        log.info("No model and no data were given, so this is the demo: %s on a small bundled set of pairs.", MODEL)
        settings = as_demo(settings)
    _require(settings, "model_name_or_path", "dataset_name")
    _prepare_libraries()
    from fdpo_ds.engine.train import train

    train(settings)


def _score(settings: ScoreSettings) -> None:
    _require(settings, "model_name_or_path", "dataset_name")
    _check_output(settings.output, ".parquet", settings)
    _prepare_libraries()
    from fdpo_ds.engine.score import score

    score(settings)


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
    from fdpo_ds.model.merge import merge

    merge(settings)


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
    "score": (ScoreSettings, _score),
    "data": (DataCommandSettings, _data),
    "merge": (MergeSettings, _merge),
    "report": (ReportSettings, _lazily("tracking.report", "report")),
    "divergence": (DivergenceSettings, _lazily("analysis", "divergence")),
    "simplex": (SimplexSettings, _lazily("analysis", "simplex")),
}


def _require(settings: Settings, *names: str) -> None:
    for name in names:
        if not getattr(settings, name):
            raise UserError(f"--{name} is required.")


def _prepare_libraries() -> None:
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Packs differ in size, which would fragment fixed segments.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if os.environ.get("RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # About DeepSpeed's calls into torch, which users can do nothing about.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="fdpo", description="Fast f-divergence DPO under DeepSpeed.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (settings, _) in COMMANDS.items():
        about = settings.__doc__
        positional = "".join(
            f"{key.upper()} " for key, field in settings.model_fields.items() if POSITIONAL in field.metadata
        )
        usage = f"%(prog)s {positional}[--config YAML] [--SETTING VALUE ...]"
        add_flags(commands.add_parser(name, help=about, description=about, usage=usage, allow_abbrev=False), settings)
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        arguments, unknown = parser.parse_known_args(shield_values(sys.argv[1:] if argv is None else argv))
        settings, run = COMMANDS[arguments.command]
        run(read_settings(settings, arguments, unknown))
    except (UserError, FloatingPointError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_initialized() and sys.exception() is None:
            distributed.destroy_process_group()
