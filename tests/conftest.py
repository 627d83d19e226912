import os

import pytest
from hypothesis import HealthCheck, settings

from prefixkv import COMPILED

# OpenMP's idle threads spin, so workers that each take every core slow one another many times over.
# The tests of threads choose their own number.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker(other := "uncompiled" if COMPILED else "compiled"):
        pytest.skip(f"it is for the {other} build")
