"""Fixtures that run `fdpo eval`, for the tests of evaluation, judging and generation."""

import json
from pathlib import Path

import pytest

from fdpo_ds.commands import cli
from tests.ranks import flags


@pytest.fixture
def evaluate():
    """Runs `fdpo eval` in this process, and returns results.json."""

    def run(benchmark, *models, output_dir="out", **settings):
        cli.main(["eval", benchmark, *map(str, models), *flags(output_dir=output_dir, **settings)])
        return json.loads(Path(output_dir, "results.json").read_text())

    return run


@pytest.fixture
def refused(evaluate, capsys):
    """The same for a command that must fail. Returns its error."""

    def run(*words, **settings):
        with pytest.raises(SystemExit, match="2"):
            evaluate(*words, **settings)
        return capsys.readouterr().err

    return run
