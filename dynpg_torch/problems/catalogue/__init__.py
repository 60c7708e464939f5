"""Parametrised problems. Each name in `__all__` also works on the command line."""

from dynpg_torch.problems.catalogue.control import LinearQuadratic
from dynpg_torch.problems.catalogue.examples import committal, dice, stalling_chain
from dynpg_torch.problems.catalogue.generated import garnet, gridworld, tied_gridworld
from dynpg_torch.problems.catalogue.inventory import LostSales, lost_sales_mdp
from dynpg_torch.problems.catalogue.options import BermudanPut, MaxCall

__all__ = [
    "BermudanPut",
    "LinearQuadratic",
    "LostSales",
    "MaxCall",
    "committal",
    "dice",
    "garnet",
    "gridworld",
    "lost_sales_mdp",
    "stalling_chain",
    "tied_gridworld",
]
