"""Runs a command in which every Python process sees the pretend GPU."""

import os
import sys
from pathlib import Path

from tests import pretend_gpu

here = Path(__file__).resolve().parent
pretend_gpu.library()
paths = [str(here / "site"), str(here.parents[1]), os.getenv("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.execvp(sys.argv[1], sys.argv[1:])
