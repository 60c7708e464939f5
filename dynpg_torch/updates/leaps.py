"""Leaving a local optimum: where a far-off continuous action beats the policy's own."""

import torch
from torch import Tensor

from dynpg_torch.policies import Network
from dynpg_torch.updates.descent import Descent
from dynpg_torch.updates.logits import fit_logits

_HELD_SHARE, _FEWEST_HELD = 1 / 4, 32
# A gain must pass this many standard errors, plus this share of Q's range in a state.
_SURE, _WORTHWHILE = 2.0, 1e-4


def leap_targets(
    judge: Network, x: Tensor, actions: Tensor, q: Tensor, descent: Descent
) -> Tensor | None:
    """The best action [n, m] in each state, or None unless that surely gains on the first.

    The best of a state's sampled Q would mostly pick noise. So `judge` learns the choice as a
    discrete policy, and its gain is measured on states that it has not seen.

    Args:
        judge: A fresh network with K outputs.
        x: Packed observations [n, ...], shuffled.
        actions: [K, n, m]: the policy's own action, then the leaps.
        q: Their sampled values [K, n].
        descent: The size of the judge's fit.
    """
    held, best = int(_HELD_SHARE * len(x)), q.amax(0)
    least = _WORTHWHILE * (best - q.amin(0)).mean()
    if held < _FEWEST_HELD or (best - q[0]).mean() <= least:
        return None
    tried = torch.arange(len(q))[:, None].expand(len(q), len(x) - held)
    fit_logits(judge, x[held:], tried, q[:, held:], descent)
    with torch.no_grad():
        logits = judge(x)
    leads, picks = (logits - logits[:, :1]).max(1)
    rows = torch.arange(len(x))
    gains = q[picks, rows] - q[0]
    moved = leads >= _clearest(leads[held:], gains[held:])
    std, gain = torch.std_mean((gains * moved)[:held])
    sure = gain > _SURE * std / held**0.5 + least
    return actions[picks * moved, rows].double() if sure else None


def _clearest(leads: Tensor, gains: Tensor) -> Tensor:
    """The lead above which `gains` [n] stand out most. Marginal leaps only add noise."""
    leads, order = leads.sort(descending=True)
    gains = gains[order]
    return leads[(gains.cumsum(0) / gains.square().cumsum(0).sqrt().clamp_min(1e-300)).argmax()]
