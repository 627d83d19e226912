"""`MetricsCollector`: the manager's and the tiers' counters, for prometheus-client."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from prefixkv._checks import check_type, describe
from prefixkv._extras import require
from prefixkv.core.manager import BlockManager
from prefixkv.errors import InvalidTypeError, InvalidValueError

if TYPE_CHECKING:
    from prometheus_client import Metric

    from prefixkv.tiers import Tiers, TierStats, TierWorker

_Row = tuple[Literal["gauge", "counter"], str, str, str | None, float | Mapping[str, float]]
"""Type, name, help, label and value; with a label, a value for each of its values."""

_LABEL = re.compile("(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_OWN_LABELS = ("state", "tier", "kind")
_COUNTERS = {
    "requests": "Requests whose first step has committed.",
    "prompt_tokens": "Prompt tokens of those requests.",
    "cached_tokens": "Prompt tokens that were reused.",
    "preemptions": "Times that a sequence gave its blocks back.",
    "resumed_tokens": "Tokens that preempted sequences had when they ran again.",
    "resumed_cached_tokens": "Resumed tokens that were reused.",
    "evicted_blocks": "Published blocks dropped to make room.",
    "invalidated_blocks": "Published blocks dropped by invalidate and clear.",
    "merged_blocks": "Blocks that were computed twice.",
    "copied_blocks": "Blocks copied before a write.",
    "loaded_blocks": "Blocks that arrived from a tier.",
    "received_tokens": "Tokens whose KV came from another engine.",
    "saved_checkpoints": "Recurrent states that were saved.",
    "restored_checkpoints": "Recurrent states that were loaded for a hit.",
}


class MetricsCollector:
    """Register it with a prometheus-client registry. Any thread may scrape it, and steps pay nothing for it.

    Args:
        manager: whose `stats()` to export, or `None` on a rank that has only tiers.
        tiers: a `Tiers` or a `TierWorker`.
        labels: constant labels for every sample. No label's value ever comes from a request.

    Raises:
        InvalidTypeError, InvalidValueError: for an argument that cannot be used.
        MissingExtraError: without the `metrics` extra.
    """

    def __init__(
        self,
        manager: BlockManager | None,
        tiers: Tiers | TierWorker | None = None,
        *,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        require("metrics", "MetricsCollector", "prometheus_client")
        if manager is not None or tiers is None:
            check_type("manager", manager, BlockManager)
        if tiers is not None:
            from prefixkv.tiers import Tiers, TierWorker  # Loads torch, which a manager alone does not need.

            check_type("tiers", tiers, Tiers, TierWorker)
        if labels is not None and not isinstance(labels, Mapping):
            raise InvalidTypeError(f"labels must be a dict of str to str, not {describe(labels)}")
        self._labels = dict(labels or {})
        for name, value in self._labels.items():
            if not isinstance(name, str) or not _LABEL.fullmatch(name) or name in _OWN_LABELS:
                raise InvalidValueError(f"a label needs a Prometheus name other than {_OWN_LABELS}, not {name!r}")
            check_type(f"the label {name}", value, str)
        self._manager = manager
        self._tiers = tiers

    def collect(self) -> Iterator[Metric]:
        """The metric families, from one snapshot of the manager and one of the tiers."""
        from prometheus_client import Metric

        rows = [] if self._manager is None else list(_manager_rows(self._manager))
        rows += [] if self._tiers is None else _tier_rows(self._tiers.stats())
        for kind, name, text, label, values in rows:
            metric = Metric(f"prefixkv_{name}", text, kind)
            for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
                labels = {**self._labels, **({} if label is None else {label: key})}
                metric.add_sample(metric.name + "_total" * (kind == "counter"), labels, float(value))
            yield metric


def _manager_rows(manager: BlockManager) -> Iterator[_Row]:
    stats = manager.stats()
    blocks = {"free": stats.free_blocks, "cached": stats.cached_blocks, "held": stats.held_blocks}
    yield "gauge", "blocks", "Blocks of the pool.", "state", blocks
    yield "gauge", "open_sequences", "Sequences that are open.", None, stats.open_sequences
    yield "gauge", "leases", "Leases in force.", None, stats.leases
    yield "gauge", "checkpoints", "Checkpoints of recurrent state in the cache.", None, stats.checkpoints
    for name, text in _COUNTERS.items():
        yield "counter", name, text, None, getattr(stats, name)


def _tier_rows(stats: TierStats) -> Iterator[_Row]:
    host = {"used": stats.host_used_blocks, "free": stats.host_blocks - stats.host_used_blocks}
    saved = {"host": stats.host_saved_blocks, "store": stats.store_saved_blocks}
    loaded = {"host": stats.host_loaded_blocks, "store": stats.store_loaded_blocks}
    yield "gauge", "host_blocks", "Blocks of the host tier.", "state", host
    yield "gauge", "store_queued_bytes", "KV that waits to be written.", None, stats.queued_bytes
    yield "gauge", "store_pending_drops", "Invalidations not yet carried out.", None, stats.pending_drops
    yield "gauge", "store_available", "1 while lookups go to the store.", None, stats.store_available
    yield "counter", "tier_saved_blocks", "Blocks written to a tier.", "tier", saved
    yield "counter", "tier_loaded_blocks", "Blocks brought back from a tier.", "tier", loaded
    yield "counter", "tier_missed_blocks", "Blocks that no tier could give.", None, stats.missed_blocks
    yield "counter", "tier_unsaved_blocks", "Blocks that the store was not given.", None, stats.unsaved_blocks
    yield "counter", "tier_deleted_blocks", "Entries deleted by invalidate and clear.", None, stats.deleted_blocks
    yield "counter", "tier_faults", "Faults in the tiers.", "kind", stats.faults
