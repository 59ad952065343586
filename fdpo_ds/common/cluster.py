"""Import these from their own modules."""

from fdpo_ds.common.local_ranks import LocalRanks
from fdpo_ds.common.stopping import Stopped, StopSignal

__all__ = ["LocalRanks", "StopSignal", "Stopped"]
