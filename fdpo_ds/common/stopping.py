"""Stopping on a signal or Ctrl-C without losing work. It imports no torch, so that listening can start at once."""

import math
import os
import select
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
_ONE_KEYPRESS_SECONDS = 0.1
"""Wrappers such as `timeout` deliver one Ctrl-C twice. Two that come this close together count as one."""
STOPPED_EXIT_CODE = 75
"""EX_TEMPFAIL: the run is saved, and the same command continues it."""
INTERRUPTED_EXIT_CODE = 130


class Stopped(Exception):
    """All ranks have agreed to stop, after a signal."""


class StopSignal:
    """A signal only sets a flag, which the ranks act on together between steps. The state is process-wide."""

    received = 0
    """The number of the signal that arrived, or 0."""
    has_made_progress = False
    """Whether anything has been scored or trained. Until then there is nothing to save, so Ctrl-C ends at once."""
    _interrupted_at = math.inf

    @classmethod
    def listen(cls) -> None:
        """Handles SIGUSR1 and SIGTERM from now on, and Ctrl-C too unless this is a background job that ignores it."""
        cls._listen_for_stops()
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, cls._on_ctrl_c)

    @classmethod
    @contextmanager
    def listening(cls) -> Iterator[None]:
        """Handles SIGUSR1 and SIGTERM inside the block only. Ctrl-C still raises KeyboardInterrupt."""
        before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        cls._listen_for_stops()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @classmethod
    def was_ctrl_c(cls) -> bool:
        return cls._interrupted_at < math.inf

    @classmethod
    def _listen_for_stops(cls) -> None:
        cls.received, cls.has_made_progress, cls._interrupted_at = 0, False, math.inf
        for number in _STOP_SIGNALS:
            signal.signal(number, cls._on_stop)

    @classmethod
    def _on_stop(cls, number: int, _: object) -> None:
        # torchrun turns a second Ctrl-C into SIGTERM, so there it means "end now". The deepspeed launcher sends
        # SIGTERM along with the first Ctrl-C, so there it must not.
        if number == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ:
            cls._end_if_asked_again()
        cls.received = number

    @classmethod
    def _on_ctrl_c(cls, number: int, _: object) -> None:
        if cls.was_ctrl_c():
            cls._end_if_asked_again()
            return
        if not cls.has_made_progress:
            raise KeyboardInterrupt
        cls.received, cls._interrupted_at = number, time.monotonic()
        _outlive_pipes()
        _tell("Stopping once the work so far is saved. Ctrl-C again ends at once.")

    @classmethod
    def _end_if_asked_again(cls) -> None:
        if time.monotonic() - cls._interrupted_at > _ONE_KEYPRESS_SECONDS:
            _tell("Interrupted. The same command continues from the last checkpoint.")
            os._exit(INTERRUPTED_EXIT_CODE)


def _outlive_pipes() -> None:
    """Points broken output pipes at /dev/null. Ctrl-C also ends a `| tee log`, and a write would then fail the save."""
    pipes = select.poll()
    for descriptor in (1, 2):
        pipes.register(descriptor, select.POLLERR)
    time.sleep(_ONE_KEYPRESS_SECONDS)
    for descriptor, _ in pipes.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _tell(message: str) -> None:
    """Writes unbuffered, because a signal handler may have interrupted a buffered write."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):
            os.write(2, f"\n{message}\n".encode())
