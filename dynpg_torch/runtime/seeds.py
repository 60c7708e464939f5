"""Random streams that depend on their keys alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seeded(*keys: int) -> torch.Generator:
    """A CPU generator whose stream is a function of `keys`."""
    (seed,) = np.random.SeedSequence([len(keys), *keys]).generate_state(1)
    return torch.Generator().manual_seed(int(seed))


def draw_seed(generator: torch.Generator) -> int:
    """A 62-bit seed for another stream."""
    return int(torch.randint(1 << 62, (), generator=generator))


@contextmanager
def own_global_rng(*keys: int) -> Iterator[None]:
    """Seed torch's global CPU generator for a block, then put it back.

    Weight initialisation and dropout take no generator argument.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.set_state(seeded(*keys, 0).get_state())
        yield
