"""Runs a kernel on torch's own threads.

After each operation torch's OpenMP workers spin for a while. A second pool of threads, such as Numba's, would have
to compete with them for the cores in every layer, so the kernel is handed to those same workers.
"""

from __future__ import annotations

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch


@cache
def _openmp() -> Any:
    """The entry point of the OpenMP runtime that torch links, or `None`. GNU's, LLVM's and Intel's all have it."""
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return None
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


@cache
def _executor(pid: int) -> ThreadPoolExecutor:
    """One per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="prefixkv")


def run(kernel: Any, record: bytes, threads: int) -> None:
    """Call `kernel` on `threads` threads that share one writable copy of `record`, and wait for them."""
    memory = (ctypes.c_char * len(record)).from_buffer_copy(record)
    call = ctypes.addressof(memory)
    if threads == 1:
        kernel.ctypes(call)
    elif parallel := _openmp():
        parallel(kernel.address, call, threads, 0)
    else:
        others = [_executor(os.getpid()).submit(kernel.ctypes, call) for _ in range(threads - 1)]
        try:
            kernel.ctypes(call)
        finally:
            wait(others)
