"""Starts a command's ranks on this machine, as a study and the doctor do, and waits for them."""

import ctypes
import math
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import IO, Any

from fdpo_ds.common.stopping import STOPPED_EXIT_CODE

_GRACE_SECONDS = 10
"""After one rank has failed, the others get this long to exit before they are killed."""
_PR_SET_PDEATHSIG = 1
"""The option of prctl that has Linux send a process a signal when its parent dies."""


class LocalRanks:
    """Used like one `subprocess.Popen`. Unlike a launcher, it gives the ranks as long as they need to save."""

    def __init__(
        self, command: Sequence[str], ranks: int, environment: Mapping[str, str], output: IO[Any] | None = None
    ) -> None:
        shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
        shared["MASTER_PORT"] = str(_free_port())
        places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
        # In a session of its own, a rank gets no Ctrl-C. If this process dies, it gets SIGTERM, and so saves and stops.
        tie_to_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
        self._processes = [
            subprocess.Popen(
                command,
                env={**environment, **place},
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=tie_to_parent,
            )
            for place in places
        ]
        self._first_code, self._deadline = 0, math.inf
        self.returncode: int | None = None

    def poll(self) -> int | None:
        """None until all ranks have ended, then the first exit code that was not 0, or 0. A failure ends the rest."""
        codes = [process.poll() for process in self._processes]
        if not self._first_code and (code := next(filter(None, codes), 0)):
            self._first_code = code
            if code != STOPPED_EXIT_CODE:
                self._deadline = time.monotonic() + _GRACE_SECONDS
        if time.monotonic() > self._deadline:
            self.send_signal(signal.SIGKILL)
        if None not in codes:
            self.returncode = self._first_code
        return self.returncode

    def wait(self) -> int:
        while (code := self.poll()) is None:
            time.sleep(0.1)
        return code

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
