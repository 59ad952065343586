"""`fdpo deepspeed`: DeepSpeed's launcher, made to give every node the same arguments, caches and hub settings."""

import logging
import os
import shlex
import signal
from collections.abc import Sequence

from deepspeed.launcher import multinode_runner, runner

log = logging.getLogger(__name__)

_PREFIXES_PASSED_ON = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "FDPO_")
_PASSED_ON = (*_PREFIXES_PASSED_ON, "XDG_CACHE_HOME", "DEEPSPEED_TIMEOUT", "TRITON_CACHE_DIR")


def launcher(argv: Sequence[str]) -> None:
    runner.EXPORT_ENVS += _PASSED_ON
    runner.PDSHRunner = _QuotingRunner
    # Exports become part of a command line, which every user of a node can read.
    tokens = [name for name in os.environ if name.startswith(_PASSED_ON) and name.endswith("_TOKEN")]
    runner.EXCLUDE_ENVS |= {name: [name] for name in tokens}
    if tokens:
        log.info("%s is not sent to other nodes. For a gated model, `hf auth login` or download it first.", tokens[0])
    # DeepSpeed logs the whole command with its exports, and MLflow's variables can contain a password.
    runner.logger.addFilter(lambda record: not record.getMessage().startswith("cmd = "))
    # Ctrl-C reaches the ranks directly. If the launcher exited while they save, a second Ctrl-C could not reach them.
    signal.signal(signal.SIGINT, lambda *_: None)
    runner.main(list(argv))


class _QuotingRunner(multinode_runner.PDSHRunner):
    """pdsh hands its arguments to a remote shell. DeepSpeed quotes only some, and lets that shell expand $ and `."""

    def parse_user_args(self) -> list[str]:
        return [_quoted(word) for word in self.args.user_args]

    def add_export(self, key: str, var: str) -> None:
        if os.environ.get(key) == var:
            self.exports[key] = _quoted(var)
        else:
            # This comes from .deepspeed_env, whose author may want the shell to expand it.
            super().add_export(key, var)


def _quoted(word: str) -> str:
    """Quotes for the shell, and for pdsh, which would replace %h, %u and %n."""
    return shlex.quote(word).replace("%", "%%")
