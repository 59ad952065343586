"""`fdpo deepspeed`: DeepSpeed's launcher, with the other nodes given the same arguments, caches and hub settings."""

import logging
import os
import shlex
import signal
from collections.abc import Sequence

from deepspeed.launcher import multinode_runner, runner

log = logging.getLogger(__name__)

_PASSED_ON = (
    "HF_",
    "HUGGINGFACE_",
    "TRANSFORMERS_",
    "FDPO_",
    "XDG_CACHE_HOME",
    "DEEPSPEED_TIMEOUT",
    "TRITON_CACHE_DIR",
)


def launcher(argv: Sequence[str]) -> None:
    runner.EXPORT_ENVS += _PASSED_ON
    runner.PDSHRunner = _QuotingRunner
    # Exports become part of a command line, which every user of a node can read.
    tokens = [name for name in os.environ if name.startswith(_PASSED_ON) and name.endswith("_TOKEN")]
    runner.EXCLUDE_ENVS |= {name: [name] for name in tokens}
    if tokens:
        log.info("%s is not sent to other nodes. For a gated model, `hf auth login` or download it first.", tokens[0])
    # That line lists the exports, and MLflow's can hold a password.
    runner.logger.addFilter(lambda record: not record.getMessage().startswith("cmd = "))
    # The ranks get Ctrl-C themselves. Leaving before they have saved would put them out of a second one's reach.
    signal.signal(signal.SIGINT, lambda *_: None)
    runner.main(list(argv))


class _QuotingRunner(multinode_runner.PDSHRunner):
    """pdsh hands its words to a remote shell. DeepSpeed quotes only some, and leaves $ and ` live in those."""

    def parse_user_args(self) -> list[str]:
        return [_quoted(word) for word in self.args.user_args]

    def add_export(self, key: str, var: str) -> None:
        if os.environ.get(key) == var:
            self.exports[key] = _quoted(var)
        else:
            # A line of .deepspeed_env, which may mean the shell to expand it.
            super().add_export(key, var)


def _quoted(word: str) -> str:
    """pdsh itself would replace %h, %u and %n."""
    return shlex.quote(word).replace("%", "%%")
