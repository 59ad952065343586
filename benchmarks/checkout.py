"""Imported first by each benchmark, so that it runs from a checkout in which the package is not installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
