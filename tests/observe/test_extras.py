import subprocess
import sys

import pytest

from prefixkv import BlockManager, MissingExtraError
from prefixkv.observe import EventPublisher, MetricsCollector
from prefixkv.tiers import TierWorker
from tests.tiers.rig import make_pool

EXTRAS = {"redis": "redis", "zmq": "events", "msgspec": "events", "prometheus_client": "metrics"}


@pytest.mark.parametrize("module", EXTRAS)
def test_a_missing_extra_is_named_and_disables_nothing_else(monkeypatch, tmp_path, module):
    features = {
        "redis": lambda: TierWorker(make_pool(), store=f"unix://{tmp_path}/none").close(),
        "events": lambda: EventPublisher(BlockManager(4), "tcp://127.0.0.1:*").close(),
        "metrics": lambda: list(MetricsCollector(BlockManager(4)).collect()),
        "none": lambda: TierWorker(make_pool(), store=tmp_path, host_blocks=1).close(),
    }
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=f"'{EXTRAS[module]}' extra"):
        features.pop(EXTRAS[module])()
    for feature in features.values():
        feature()


def test_importing_the_packages_loads_no_extra():
    code = (
        "import sys, prefixkv.observe; assert 'torch' not in sys.modules; import prefixkv.tiers;"
        f"assert not sys.modules.keys() & {set(EXTRAS)}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
