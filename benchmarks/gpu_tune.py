"""Tries tile settings, and prints the fastest as rows for the table in `attention/_triton/settings.py`.

`gpu.py` runs this. A setting is timed only if it agrees with the reference and does not spill.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import triton

from benchmarks.gpu_cases import DEVICE, LAYERS, TOY, Case, Run, Shape, milliseconds, on_every_core, seconds_left
from prefixkv.attention._triton import launch, settings
from prefixkv.attention._triton.settings import Setting, Settings
from prefixkv.attention.backend import Cache

WORK = {
    "decode": [Shape("", [Run(64, 4096)]), Shape("", [Run(1, 65536), Run(31, 512)])],
    "shared": [Shape("", [Run(16, 16384)], shared=0.9)],
    "prefill": [Shape("", [Run(1, 4096, 4096)]), Shape("", [Run(1, 8192, 512)])],
}
# (rows, keys, warps, stages), beside those of the table.
TILES = {
    ("128", "decode"): [(16, 32, 4, 5), (16, 64, 4, 3), (16, 64, 4, 7), (16, 128, 4, 3), (16, 128, 8, 5)],
    ("128", "shared"): [(64, 64, 4, 5), (64, 64, 8, 5)],
    ("128", "prefill"): [(64, 64, 4, 5), (128, 64, 8, 3), (128, 64, 8, 7), (128, 128, 8, 3), (128, 128, 8, 5)],
    ("256", "decode"): [(16, 32, 4, 3), (16, 64, 4, 3), (16, 64, 8, 5)],
    ("256", "prefill"): [(128, 32, 8, 5), (128, 32, 8, 3), (64, 64, 8, 3), (64, 32, 4, 5)],
    ("576", "decode"): [(16, 32, 8, 5), (16, 16, 4, 5)],
    ("576", "prefill"): [(32, 32, 8, 3), (32, 16, 8, 5)],
    ("latent", "decode"): [(16, 32, 4, 5), (16, 64, 8, 3), (16, 64, 8, 5)],
    ("latent", "prefill"): [(32, 32, 8, 3), (32, 32, 8, 5)],
}


class Trial(NamedTuple):
    head: str
    role: str
    setting: Setting


def table_key(head: str) -> tuple[str, str]:
    return settings.chip(torch.empty(0, device=DEVICE).device).architecture, head


def table_row(head: str) -> Settings:
    return Settings(*(Setting(*setting) for setting in settings.TABLE[table_key(head)]))


@contextmanager
def applied(trial: Trial) -> Iterator[None]:
    key, before = table_key(trial.head), table_row(trial.head)
    settings.TABLE[key] = before._replace(**{trial.role: trial.setting})
    launch._known_kernels.cache_clear()
    try:
        yield
    finally:
        settings.TABLE[key] = before


def check(trial: Trial) -> Trial:
    """The trial with its true occupancy. Raises if it is wrong, too large or spills."""
    pool = Case(Shape("", [Run(1, 32)], trial.head)).pool
    with applied(trial):
        pool.warmup()
        variant, _ = launch._find_kernels(Cache(*pool.caches(0), 1.0, 1.0), pool.dtype).attend[trial.role]
    if TOY:
        return trial
    kernel, chip = variant._compiled, triton.runtime.driver.active.utils.get_device_properties(pool.device.index)
    if kernel.n_spills:
        raise RuntimeError(f"{kernel.n_spills} registers spill")
    by_registers = chip["max_num_regs"] // (kernel.n_regs * trial.setting.warps * chip["warpSize"])
    occupancy = max(1, min(by_registers, chip["max_shared_mem"] // kernel.metadata.shared))
    return trial._replace(setting=trial.setting._replace(occupancy=occupancy))


def trials() -> Iterator[Trial]:
    for (head, role), tiles in TILES.items():
        current = getattr(table_row(head), role)
        for tile in dict.fromkeys([current[:4], *tiles]):
            yield Trial(head, role, Setting(*tile, current.occupancy))


@torch.no_grad()
def main() -> None:
    wanted, times = list(trials())[: 2 if TOY else None], {}
    print("| Head | Role | (rows, keys, warps, stages, occupancy) | ms |\n|---|---|---|---|")
    for trial, checked in zip(wanted, on_every_core(check, wanted, 0.7 * seconds_left())):
        if isinstance(checked, Exception) or seconds_left() < 5:
            reason = checked if isinstance(checked, Exception) else "out of time"
            print(f"| {trial.head} | {trial.role} | {trial.setting[:4]} | not timed: {reason} |")
            continue
        with applied(checked):
            cases = [Case(shape._replace(head=trial.head)) for shape in WORK[trial.role]]
            each = [milliseconds(partial(case.attend, shared_prefixes=case.shared)) for case in cases]
        times[checked] = statistics.geometric_mean(each)
        print(f"| {trial.head} | {trial.role} | {tuple(checked.setting)} | {', '.join(f'{ms:.3f}' for ms in each)} |")
    if not times:
        raise SystemExit("no setting could be timed")

    print("\nThe fastest. Check them with PREFIXKV_COMPILE_ALL=1 pytest tests/attention/test_compile.py\n")
    slowest_first = sorted(times, key=times.get, reverse=True)
    for head in LAYERS:
        row = table_row(head)._replace(**{trial.role: trial.setting for trial in slowest_first if trial.head == head})
        print(f"    {table_key(head)}: {tuple(map(tuple, row))},".replace("'", '"'))


if __name__ == "__main__":
    main()
