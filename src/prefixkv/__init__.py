"""A prefix-caching KV block manager for LLM inference engines. Importing it loads numpy and xxhash, never torch.

`COMPILED` says whether the inner core runs as C, or as the same source in plain Python.
"""

from prefixkv.core.arrays.loops import COMPILED
from prefixkv.core.builder import StepBuilder
from prefixkv.core.cache.kinds import Chunked, Full, GroupKind, Recurrent, Window
from prefixkv.core.cache.policy import CachedRun, EvictionPolicy, ServedRequest
from prefixkv.core.eviction.leases import Lease
from prefixkv.core.explain import Explanation, Probe
from prefixkv.core.manager import BlockManager
from prefixkv.core.outside.event_types import AllCleared, BlocksRemoved, BlocksStored
from prefixkv.core.outside.events import Events
from prefixkv.core.outside.ledger import Transfer
from prefixkv.core.outside.transfers import Transfers
from prefixkv.core.scheduling.layout import Layout, StateWork
from prefixkv.core.scheduling.sharing import SharedPrefixes
from prefixkv.core.sequence import Sequence
from prefixkv.core.stats import Stats
from prefixkv.core.step import Step
from prefixkv.core.values.digest import digest
from prefixkv.core.values.prompt import Adapter, Media, Prompt
from prefixkv.errors import (
    CapacityError,
    InvalidTypeError,
    InvalidValueError,
    InvariantError,
    MissingExtraError,
    PrefixKVError,
    StateError,
)

__version__ = "0.1.0"

__all__ = [
    "COMPILED",
    "Adapter",
    "AllCleared",
    "BlockManager",
    "BlocksRemoved",
    "BlocksStored",
    "CachedRun",
    "CapacityError",
    "Chunked",
    "Events",
    "EvictionPolicy",
    "Explanation",
    "Full",
    "GroupKind",
    "InvalidTypeError",
    "InvalidValueError",
    "InvariantError",
    "Layout",
    "Lease",
    "Media",
    "MissingExtraError",
    "PrefixKVError",
    "Probe",
    "Prompt",
    "Recurrent",
    "Sequence",
    "ServedRequest",
    "SharedPrefixes",
    "StateError",
    "StateWork",
    "Stats",
    "Step",
    "StepBuilder",
    "Transfer",
    "Transfers",
    "Window",
    "digest",
]
