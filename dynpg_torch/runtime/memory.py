"""The size limit: refuse what cannot fit before it is allocated."""

import os
from functools import cache
from pathlib import Path

import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@cache
def _installed() -> int:
    total = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def memory_limit() -> float:
    """Bytes that one model or stack may take: `DYNPG_MAX_GB`, or else half of the memory."""
    given = os.environ.get("DYNPG_MAX_GB")
    return float(given) * 1e9 if given else _installed() / 2


def require_memory(size: float, what: str, way_out: str) -> None:
    """Raise a ValueError if `what`, of `size` bytes, is past the limit."""
    if size > memory_limit():
        raise ValueError(
            f"{what} needs {size / 1e9:,.3g} GB of memory, and the limit is "
            f"{memory_limit() / 1e9:,.3g} GB. {way_out}, or raise the limit with DYNPG_MAX_GB."
        )
