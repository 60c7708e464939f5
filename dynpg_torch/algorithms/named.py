"""The named algorithms. They share `Algorithm`'s arguments and differ in what they choose."""

from dynpg_torch.algorithms.loop import Algorithm


class DynPG(Algorithm):
    """Dynamic Policy Gradient: one policy per time step, last first, with the future frozen.

    With a horizon, `policy` depends on time. Without one, stages are added until they converge,
    `policy` is the last of them, used at every step, and `stack` holds them all.
    """

    name = "DynPG"


class DynNPG(Algorithm):
    """DynPG with natural-gradient steps inside each stage."""

    name = "DynNPG"


class DynAC(Algorithm):
    """Dynamic actor-critic: DynPG with a critic in place of the stored policies."""

    name = "DynAC"


class SimPG(Algorithm):
    """Simultaneous policy gradient: all time steps of a finite horizon, trained at once."""

    name = "SimPG"


class PG(Algorithm):
    """Policy gradient on one stationary policy, optionally with entropy regularisation."""

    name = "PG"


class NPG(Algorithm):
    """Natural policy gradient on one stationary policy."""

    name = "NPG"


class HPMD(Algorithm):
    """Homotopic policy mirror descent: mirror steps with a regulariser that fades."""

    name = "HPMD"
