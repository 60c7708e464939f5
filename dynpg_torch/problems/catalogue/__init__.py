"""Parametrised problems. Each name in `__all__` also works on the command line."""

from dynpg_torch.problems.catalogue.examples import committal, dice, stalling_chain
from dynpg_torch.problems.catalogue.generated import garnet, gridworld, tied_gridworld

__all__ = [
    "committal",
    "dice",
    "garnet",
    "gridworld",
    "stalling_chain",
    "tied_gridworld",
]
