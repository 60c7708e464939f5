"""The mirror step that an algorithm's settings stand for."""

from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.updates.bregman import Divergence, Euclidean, make_divergence
from dynpg_torch.updates.mirror import Homotopy

SCHEDULES = ("fast", "exponential", "constant")
_FAST_RATE = 0.1


def update_of(settings: Settings) -> str:
    """The update that was asked for, or the algorithm's own."""
    own = {"NPG": "natural", "DynNPG": "natural", "HPMD": "mirror"}
    return settings.update or own.get(settings.algorithm, "gradient")


def divergence_of(settings: Settings) -> Divergence:
    """The user's divergence; otherwise KL, or the Euclidean one for a plain gradient."""
    update, homotopic = update_of(settings), settings.algorithm == "HPMD"
    if settings.divergence is not None and update != "mirror":
        raise ValueError('divergence belongs to the mirror step: use HPMD or update="mirror".')
    if not homotopic and (settings.schedule is not None or settings.tau is not None):
        raise ValueError(f"schedule and tau belong to HPMD, not to {settings.algorithm}.")
    if homotopic and update != "mirror":
        raise ValueError("HPMD takes mirror steps: leave out update, or use PG or NPG.")
    if settings.entropy and update == "mirror":
        raise ValueError("The mirror step takes no fixed entropy bonus: use PG or NPG.")
    plain = update == "gradient" and not settings.entropy
    return Euclidean() if plain else make_divergence(settings.divergence)


def schedule_of(settings: Settings) -> str:
    """The name of the step schedule. Outside HPMD a given `lr` is a constant step."""
    if settings.algorithm != "HPMD":
        return "constant" if settings.paper or settings.lr else "fast"
    name = settings.schedule or ("exponential" if settings.paper else "fast")
    if name not in SCHEDULES[settings.paper :]:
        wanted = " or ".join(map(repr, SCHEDULES[settings.paper :]))
        raise ValueError(f"schedule is {settings.schedule!r}; give {wanted}.")
    return name


def homotopy_of(settings: Settings, discount: float, reward: float, constant: float) -> Homotopy:
    """The step sizes for exact Q.

    Args:
        settings: The algorithm's settings.
        discount: The rate of the published exponential schedule.
        reward: The size of the rewards, which the fast schedule is relative to.
        constant: The default constant step, outside HPMD.
    """
    homotopic, lr = settings.algorithm == "HPMD", settings.at_stage("lr", 0)
    tau = float(homotopic) if settings.tau is None else settings.tau
    name = schedule_of(settings)
    if name == "fast":
        return Homotopy(lr or 1 / reward, _FAST_RATE, tau=tau)
    if name == "exponential":
        return Homotopy(lr or 1.0, discount, tau=tau)
    return Homotopy(lr or (1.0 if homotopic else constant), tau=tau)
