"""How the commands set up Python and other libraries, before these are imported."""

import atexit
import gc
import logging
import os
import warnings

_DEFAULTS = {
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # The address that it would print can hold a password.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its own retries take minutes. A run keeps trying for as long as it lasts anyway.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    # A bar shows only for work that lasts, such as a real download.
    "TQDM_DELAY": "2",
}


def quieten() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if os.environ.get("RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # About DeepSpeed's calls into torch, which users can do nothing about.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # A run's summary names its device.
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in record.getMessage())


def tune_memory() -> None:
    # Imports make a million lasting objects. Walking them again and again, and once more at exit, takes seconds.
    gc.set_threshold(5000, 10, 100)
    atexit.register(gc.freeze)
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Packs differ in size, which would fragment fixed segments.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
