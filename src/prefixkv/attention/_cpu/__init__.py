"""The `cpu` back end: Numba kernels that read pages in place, and torch's fused attention for long prefills."""

from prefixkv.attention._cpu.dispatch import Attend, Write

__all__ = ["Attend", "Write"]
