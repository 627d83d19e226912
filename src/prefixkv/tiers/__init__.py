"""KV kept outside the pool: in host memory, in a directory, or in Valkey or Redis."""

from prefixkv.tiers._stats import TierStats
from prefixkv.tiers._tiers import Tiers
from prefixkv.tiers._worker import TierWorker

__all__ = ["TierStats", "TierWorker", "Tiers"]
