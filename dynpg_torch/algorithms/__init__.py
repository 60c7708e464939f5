"""The algorithms, as Lightning modules on one loop."""

from dynpg_torch.algorithms.loop import Algorithm
from dynpg_torch.algorithms.named import HPMD, NPG, PG, DynAC, DynNPG, DynPG, SimPG
from dynpg_torch.algorithms.settings import Settings

__all__ = ["HPMD", "NPG", "PG", "Algorithm", "DynAC", "DynNPG", "DynPG", "Settings", "SimPG"]
