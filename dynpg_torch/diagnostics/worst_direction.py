"""Gradient domination of a deterministic loss, from descents into its minimum."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import brentq

from dynpg_torch.diagnostics.flow import Flow, follow_flow
from dynpg_torch.diagnostics.objective import (
    CannotTell,
    Objective,
    random_direction,
    typical_size,
)
from dynpg_torch.diagnostics.power_law import PowerLaw, dominated_region
from dynpg_torch.diagnostics.result import GradientDomination

_FIRST_KICK = 0.2  # as a share of the typical parameter
_KICK_RATIO = -16  # alternate sides, as an inflection looks like a minimum from one of them
_WHY_NO_LAW = {
    "unbounded": "descent runs off to infinity, so this is not near a minimum.",
    "budget": "descent did not reach a minimum within max_evaluations. Train further first, or "
    "raise the limit.",
    "stalled": "descent stalled before the gradient vanished like a power of the gap. The loss "
    "may have a kink there (see check_analyticity), or too few digits.",
    "rounding": "the gradient reached its rounding floor before the exponent settled.",
    "deep": "the loss does not level off as the gradient vanishes, so no minimum is near.",
}


def estimate_from_flows(
    objective: Objective, budget: int, generator: torch.Generator
) -> tuple[GradientDomination, float]:
    """Descend from the start, then from kicks off the minimum, and keep the worst exponent.

    Returns:
        The estimate, and how far its level may be off.
    """
    start = objective(objective.start)
    reach = typical_size(start.x) * math.sqrt(len(start.x))
    first = follow_flow(objective, start, 0.2 * reach, budget * 2 // 3, generator)
    if first.ending in ("unbounded", "budget"):
        raise CannotTell(_WHY_NO_LAW[first.ending])
    # Near 1 the minimum lies at infinity: there is no point to kick off, and no worse exponent.
    at_infinity = first.law is not None and first.law.slope > 0.97
    kicked = [] if at_infinity else _kicked_flows(objective, first, budget, generator)

    flows = [first, *kicked]
    settled = [(flow, flow.law) for flow in flows if flow.law]
    if not settled:
        moved = [flow for flow in flows if len(flow.norms) > 1 or flow.ending == "stalled"]
        raise CannotTell(_WHY_NO_LAW[moved[-1].ending] if moved else "the loss is flat here.")
    worst, law = max(settled, key=lambda pair: pair[1].slope - pair[1].spread)
    fitted_up_to = worst.fitted_up_to
    if any(_undercuts(flow, law) for flow in flows if not flow.law):
        raise CannotTell("a flatter direction appears just above the rounding floor.")

    measured = [(flow.gaps, flow.norms) for flow, _ in settled]
    if len(kicked) == 3 and (corner := _corner_law(kicked, law.slope)):
        law, measured = corner
        fitted_up_to = math.inf
    if law.slope > 1.03:
        raise CannotTell("the gradient vanishes faster than the gap, so no exponent up to 1 holds.")

    gaps, norms = np.concatenate(measured, axis=1)
    beta, spread = min(law.slope, 1.0), law.spread + 0.002
    constant, region = dominated_region(gaps, norms, beta, fitted_up_to)
    interval = (min(law.slope - spread, beta - 0.002), min(law.slope + spread, 1.0))
    level = worst.end.loss - float(worst.gaps[-1])
    result = GradientDomination(beta, interval, constant, level, region, gaps, norms)
    return result, float(worst.gaps[-1] + 1e-6 * min(gaps.max(), 1e3 * region[1]))


def _kicked_flows(
    objective: Objective, first: Flow, budget: int, generator: torch.Generator
) -> list[Flow]:
    """Flows back to the minimum from ever smaller kicks along one line.

    Two are enough, unless the constant shrinks with the kick.
    """
    centre = first.end
    size = _FIRST_KICK * typical_size(objective.start, centre.x)
    kick = size * random_direction(centre.x, generator)
    flows: list[Flow] = []
    problem = "the loss is not finite round this point."
    for _ in range(5):
        start = objective(centre.x + kick)
        if start.finite:
            if centre.norm > 1e-3 * start.norm and not first.law and not flows:
                raise CannotTell(_WHY_NO_LAW[first.ending])
            allowance = (budget - objective.evaluations) * 2 // 3
            margin = 1e-6 * abs(start.loss - centre.loss) + 10 * first.gaps[-1]
            margin += 1e3 * objective.eps * abs(centre.loss)
            lowest = centre.loss - margin
            flow = follow_flow(objective, start, kick.norm().item(), allowance, generator, lowest)
            if flow.end.loss < lowest:
                flows, problem = [], "a small push lowers the loss: a saddle, not a minimum."
            elif flow.ending in ("unbounded", "budget"):
                flows, problem = [], _WHY_NO_LAW[flow.ending]
            elif flow.end.loss > centre.loss + margin + 10 * flow.gaps[-1]:
                flows, problem = [], _WHY_NO_LAW["stalled"]
            else:
                flows.append(flow)
        if len(flows) == 3 or (len(flows) == 2 and not _constant_shrinks(*flows)):
            return flows
        kick = kick / _KICK_RATIO
    raise CannotTell(problem)


def _undercuts(flow: Flow, law: PowerLaw) -> bool:
    """Whether the end of a flow with no law of its own passes well below the line of `law`."""
    heights, norms = flow.heights[-6:], flow.norms[-6:]
    return bool((norms < 0.1 * law.constant * heights**law.slope).any())


def _least_ratio(flow: Flow, beta: float) -> tuple[float, int]:
    """The log of the flow's least ``norm / gap ** beta``, and the point that has it."""
    ratios = np.log(flow.norms) - beta * np.log(flow.gaps)
    return float(ratios.min()), int(ratios.argmin())


def _constant_shrinks(far: Flow, near: Flow) -> bool:
    if not (far.law and near.law):
        return False
    beta = max(far.law.slope, near.law.slope)
    return _least_ratio(near, beta)[0] < _least_ratio(far, beta)[0] - math.log(4)


def _corner_law(flows: list[Flow], beta: float) -> tuple[PowerLaw, list] | None:
    """The law at a point where valleys of minima cross, such as the origin of (x y)^2.

    Each flow ends in one valley, with a constant that vanishes towards the crossing. The
    crossing's own exponent is the one whose constant does not depend on the size of the kick.
    """
    _, middle, near = flows
    if not (near.law and near.law.slope > beta - 0.03 and _constant_shrinks(middle, near)):
        return None

    def balance(a: Flow, b: Flow) -> float:
        def difference(slope: float) -> float:
            return _least_ratio(a, slope)[0] - _least_ratio(b, slope)[0]

        if not difference(1.0) < 0 < difference(beta):
            raise CannotTell("no exponent keeps the constant steady towards the minimum.")
        return brentq(difference, beta, 1.0)

    slope = balance(middle, near)
    drift = abs(slope - balance(flows[0], middle))
    if drift > 0.03:
        raise CannotTell("the exponent keeps changing as the minimum is approached.")
    law = replace(near.law, slope=slope, drift=drift)
    return law, [(flow.gaps, flow.norms) for flow in flows]
