import os

from hypothesis import HealthCheck, settings

# OpenMP's idle threads spin, so workers that each take every core slow one another many times over.
# The tests of threads choose their own number.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
