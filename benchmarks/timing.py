"""Shared by the benchmarks: contestants take turns, so that a noisy machine slows them alike."""

import gc
import statistics


def take_turns(contestants, rounds):
    """Call each function once a round, and return the figures that each gave."""
    figures = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            gc.collect()
            figures[name].append(measure())
    return figures


def summary(figures):
    """The median, and the range as the spread."""
    return f"{statistics.median(figures):.4g} ({min(figures):.4g} to {max(figures):.4g})"


def ratio(slow, fast):
    return statistics.median(slow) / statistics.median(fast)
