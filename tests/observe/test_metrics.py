from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from prefixkv import InvalidTypeError, InvalidValueError, Prompt, Stats
from prefixkv.observe import MetricsCollector
from tests.core.helpers import make
from tests.core.hybrid_host import Host, text
from tests.tiers.rig import Rig, ids


def scrape(collector):
    registry = CollectorRegistry()
    registry.register(collector)
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (s.name.removeprefix("prefixkv_"), *sorted(s.labels.values())): s.value for f in families for s in f.samples
    }


def test_the_samples_equal_the_stats(tmp_path):
    host = Rig(host_blocks=16, store=tmp_path)
    with host.tiers:
        host.serve(ids(1, 13)), host.hit(ids(1, 13)), host.tiers.flush()
    samples, stats = scrape(MetricsCollector(host.manager, host.tiers, labels={"model": "M"})), host.manager.stats()
    assert [samples["blocks", "M", state] for state in ("free", "cached", "held")] == [5, 3, 0]
    for name in {field.name for field in fields(Stats)} - {f"{x}_blocks" for x in ("num", "free", "cached", "held")}:
        assert samples.get((name, "M"), samples.get((f"{name}_total", "M"))) == getattr(stats, name)
    assert [samples[f"tier_{name}_blocks_total", "M", "store"] for name in ("saved", "loaded")] == [3, 0]
    assert samples["tier_loaded_blocks_total", "M", "host"] == samples["host_blocks", "M", "used"] == 3
    assert samples["tier_faults_total", "M", "corrupt"] == 0
    assert set(scrape(MetricsCollector(None, host.tiers))).isdisjoint(scrape(MetricsCollector(host.manager)))


def test_checkpoints_are_counted():
    host = Host()
    host.serve(text(1, 100)), host.serve(text(2, 100)), host.hit(text(1, 100))
    samples = scrape(MetricsCollector(host.manager))
    names = "checkpoints", "saved_checkpoints_total", "restored_checkpoints_total"
    assert [samples[name,] for name in names] == [2, 2, 1]


def test_scraping_under_load_sees_a_whole_pool_and_the_same_series(tmp_path):
    host = Rig(host_blocks=4, store=tmp_path)
    collector = MetricsCollector(host.manager, host.tiers)
    series = set(scrape(collector))
    with host.tiers, ThreadPoolExecutor(1) as threads:
        load = threads.submit(lambda: [host.serve(Prompt(ids(1, 13), salt=str(n))) for n in range(30)])
        while True:
            is_last, samples = load.done(), scrape(collector)
            assert set(samples) == series and min(samples.values()) >= 0
            assert sum(value for key, value in samples.items() if key[0] == "blocks") == 8
            if is_last:
                break
    assert samples["requests_total",] == len(load.result()) == 30


def test_misuse():
    for labels in ({"not a name": "x"}, {"state": "x"}, {"__x": "x"}):
        with pytest.raises(InvalidValueError, match="label"):
            MetricsCollector(make(), labels=labels)
    for arguments, labels, cause in (
        ((None,), None, "manager"),
        ((make(), "tiers"), None, "tiers"),
        ((make(),), {"model": 1}, "model"),
        ((make(),), ["model"], "labels"),
    ):
        with pytest.raises(InvalidTypeError, match=cause):
            MetricsCollector(*arguments, labels=labels)
