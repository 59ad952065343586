import os
from pathlib import Path

import pytest

from fdpo_ds.common import local_ranks


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("exit 0", 0),
        ("[ $RANK = 1 ] && exit 3; exec sleep 600", 3),
        ("sleep 0.$((4 * RANK)); touch $RANK; exit 75", 75),
    ],
)
def test_local_ranks_end_with_a_failure_and_wait_for_a_save(script, code, monkeypatch):
    monkeypatch.setattr(local_ranks, "_GRACE_SECONDS", 0)
    assert local_ranks.LocalRanks(["sh", "-c", script], 2, os.environ).wait() == code
    assert Path("1").exists() == (code == 75)
