import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _released_files(tmp_path):
    """The working folder is a copy of what release 1 left there. See write.py."""
    shutil.copytree(Path(__file__).with_name("v1"), tmp_path, dirs_exist_ok=True)
