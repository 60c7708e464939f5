"""The fit for continuous actions: a Newton step on Q, regressed into the Gaussian's mean."""

import math

import torch
from torch import Tensor

from dynpg_torch.policies import GaussianActions, Network
from dynpg_torch.updates.descent import Descent, scaled_inputs

_TRUST, _SHARP = 4.0, 1.5
_FULL_CURVATURE = 16
_SAMPLE = 16_384
# A fit is close enough when it leaves this share of the targets' variance.
_CLOSE = 0.01
# The slope lent to a squashed action, as a share of its range, so that it can leave a bound.
_LEAK = 0.02
_SATURATED = 4.0


def newton_targets(
    actions: Tensor, q: Tensor, spread: Tensor, trust: float = _TRUST
) -> tuple[Tensor, Tensor]:
    """Better actions, from Q at a centre and at pairs of points on either side of it.

    Q's slope is measured in each state, and its curvature is shared by all. The targets are
    linear in the sampled Q, so a regression on them averages its noise away.

    Args:
        actions: [1 + 2P, n, m]: the centre, P probes, then their mirror images.
        q: Their sampled values [1 + 2P, n].
        spread: The probes' length along each axis [m].
        trust: The longest step, in probe lengths (root mean square).

    Returns:
        The targets [n, m], and a matrix [m, m] that whitens an error by what it costs.
    """
    actions, size = actions.double(), actions.shape[2]
    probes = (actions[1:].chunk(2)[0] - actions[0]) / spread
    forth, back = q[1:].chunk(2)
    slopes = ((forth - back)[..., None] * probes).sum(0) * (size / len(probes) / 2)
    falls = (2 * q[0] - forth - back)[:, : 4 * _SAMPLE].flatten()
    curvature = _curvature(probes[:, : 4 * _SAMPLE].flatten(0, 1), falls)
    bends, axes = torch.linalg.eigh(curvature)
    slopes = slopes @ axes
    # Where Q is flat, convex or noisy, `trust` holds the step back.
    steepness = slopes.square().mean(0).sqrt()
    bends = bends.maximum(steepness / trust).clamp_min(1e-3 * float(steepness.max()) + 1e-300)
    # A state whose own Q bends far more than the shared curvature says would overshoot.
    sharpness = (2 * q[0] - forth - back).mean(0) / (_SHARP * bends.mean())
    targets = actions[0] + (slopes / bends) @ axes.T * spread / sharpness.clamp_min(1)[:, None]
    return targets, axes * (bends / bends.mean()).sqrt() / spread[:, None]


def _curvature(probes: Tensor, falls: Tensor) -> Tensor:
    """The symmetric C [m, m] for which v'Cv best fits `falls` [r] at `probes` v [r, m]."""
    size = probes.shape[1]
    i, j = torch.triu_indices(size, size) if size <= _FULL_CURVATURE else [torch.arange(size)] * 2
    terms = probes[:, i] * probes[:, j]
    upper = probes.new_zeros(size, size)
    upper[i, j] = torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (terms.T @ falls)
    return (upper + upper.T) / 2


def fit_means(
    network: Network,
    head: GaussianActions,
    x: Tensor,
    actions: Tensor,
    q: Tensor,
    spread: Tensor,
    descent: Descent,
    trust: float = _TRUST,
) -> float:
    """Regress the policy's actions on `newton_targets`, for shuffled observations `x`.

    Returns:
        How far the actions moved from the centres, in probe lengths (root mean square).
    """
    targets, whiten = newton_targets(actions, q, spread, trust)
    taken = regress_means(network, head, x, targets, whiten, spread, descent)
    moves = (taken - actions[0, : len(taken)].to(taken)) / spread.to(taken.device)
    return float(moves.square().mean().sqrt())


def regress_means(
    network: Network,
    head: GaussianActions,
    x: Tensor,
    targets: Tensor,
    whiten: Tensor,
    spread: Tensor,
    descent: Descent,
) -> Tensor:
    """Regress the policy's actions on `targets` [n, m], with errors times `whiten` [m, m].

    Returns:
        The new actions in the first rows of `x`.
    """
    inputs = scaled_inputs(network, x)
    targets, whiten = targets.to(inputs.device), whiten.to(inputs.device)
    head, spread = head.to(inputs.device), spread.to(inputs.device)
    _scale_outputs(network, head, targets[:_SAMPLE], spread)
    shift, gain = network.shift.float(), network.gain.float()
    low, high = head.low.flatten(), head.high.flatten()
    both, bounded = (high - low).isfinite(), low.isfinite() | high.isfinite()
    leak = (_LEAK * (high - low).where(both, 1) * bounded).float()
    reach = (2 * gain).clamp_min(2 * _SATURATED).where(~both, _SATURATED)
    least, most = (-reach).where(low.isfinite(), -math.inf), reach.where(high.isfinite(), math.inf)
    targets, whiten, squashed = targets.float(), whiten.float(), bool(bounded.any())
    hold = (leak * whiten.norm(dim=1)).square() / _LEAK

    def loss(outputs: Tensor, rows: slice) -> Tensor:
        raw = outputs.float() * gain + shift
        if not squashed:
            return ((raw - targets[rows]) @ whiten).square().mean()
        taken = head.to_space(raw).reshape(raw.shape).float() + leak * (raw - raw.detach())
        beyond = raw - raw.detach().clamp(least, most)
        return (((taken - targets[rows]) @ whiten).square() + hold * beyond.square()).mean()

    varied = float((targets[:_SAMPLE] @ whiten).var(0, correction=0).mean())
    descent.run(network.body, inputs, loss, enough=_CLOSE * varied)
    with torch.no_grad():
        raw = network.body(inputs[:_SAMPLE]) * gain + shift
    return head.to_space(raw).reshape(raw.shape)


@torch.no_grad()
def _scale_outputs(
    network: Network, head: GaussianActions, targets: Tensor, spread: Tensor
) -> None:
    low, high = head.low.flatten(), head.high.flatten()
    raw = head.to_raw(targets.clamp(low + spread / 4, high - spread / 4))
    std, mean = torch.std_mean(raw, 0, correction=0)
    raw_spread = spread / ((high - low) / 2).where((high - low).isfinite(), 1)
    network.shift.copy_(mean)
    network.gain.copy_(std.maximum(raw_spread / 10))
    assert network.log_std is not None
    network.log_std.copy_((raw_spread / 10).log())
