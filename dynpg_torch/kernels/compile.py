"""Compiling kernels and spreading them over threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import torch

# Below this many multiply-adds a thread costs more to wake than it saves.
_WORK_PER_THREAD = 150_000


def kernel(function: Callable[..., Any], **changes: Any) -> Callable[..., Any]:
    """Compile on first call, keeping the machine code on disk where that can be written."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, **changes}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no writable cache folder
        return numba.njit(**options)(function)


def inner_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `kernel` that allocates nothing and meets no NaN, for calls inside hot loops.

    It counts no references to its arrays, and may reorder sums so that they vectorise.
    """
    return kernel(function, _nrt=False, fastmath={"contract", "reassoc", "nnan", "nsz"})


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    # One pool per process id: a forked child inherits the object but not its threads.
    return ThreadPoolExecutor(os.cpu_count())


def spread(function: Callable[..., Any], count: int, work: float, *arguments: Any) -> list[Any]:
    """Call `function(start, stop, *arguments)` on slices of `range(count)`, in parallel.

    Numba's own `parallel=True` would load a second OpenMP runtime beside torch's.

    Returns:
        Each slice's result, in order.
    """
    threads = min(torch.get_num_threads(), int(work // _WORK_PER_THREAD), count)
    if threads < 2:
        return [function(0, count, *arguments)]
    edges = [count * i // threads for i in range(threads + 1)]
    pool = _pool(os.getpid())
    others = [pool.submit(function, edges[i], edges[i + 1], *arguments) for i in range(1, threads)]
    return [function(0, edges[1], *arguments), *(other.result() for other in others)]
