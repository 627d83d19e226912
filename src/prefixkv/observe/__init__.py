"""What a fleet watches: cache events for routers, and metrics for Prometheus.

Each class asks for its own extra when it is built, so importing this package needs none.
"""

from prefixkv.observe._choice import RouterKeys, router_keys
from prefixkv.observe._metrics import MetricsCollector
from prefixkv.observe._publisher import EventPublisher

__all__ = ["EventPublisher", "MetricsCollector", "RouterKeys", "router_keys"]
