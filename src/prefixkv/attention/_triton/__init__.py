"""The `triton` back end. Nothing in it reads a tensor on the host, so CUDA graphs can capture its calls."""

from prefixkv.attention._triton.launch import Attend, Write, precompile

__all__ = ["Attend", "Write", "precompile"]
