"""The mirror step, its homotopic schedules, and fitting a network to its target."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dynpg_torch.policies import Policy
from dynpg_torch.policies.tables import NEVER
from dynpg_torch.updates.batch import Batch
from dynpg_torch.updates.bregman import Divergence
from dynpg_torch.updates.descent import require_finite, trainable
from dynpg_torch.updates.soap import Soap

_LARGEST_LOG = 690.0  # exp of it is finite in float64
_FIT_ROWS = 1024
# A step makes a dozen temporary tables, which at this size stay in the cache.
_BLOCK_CELLS = 1 << 17


@dataclass(frozen=True)
class Homotopy:
    """Step sizes eta_k = lr * rate^(-growth * (k + 1)) and regularisation tau_k.

    Attributes:
        lr: The factor of every eta_k.
        rate: Below 1, eta_k * tau_k = tau * (1 / rate - 1). At 1, tau_k = tau / (k + 1).
        growth: 2 with exact Q, 1/2 with sampled Q.
        tau: The factor of every tau_k; 0 gives plain policy mirror descent.
    """

    lr: float = 1.0
    rate: float = 1.0
    growth: float = 2.0
    tau: float = 1.0

    def at(self, k: int) -> tuple[float, float]:
        """`mirror_step`'s `step` and `keep` for iteration `k`, counted from 0."""
        rate = max(self.rate, 1e-8)  # a discount may be 0
        keep = 1 / (1 + self.tau * (self.lr / (k + 1) if rate == 1 else 1 / rate - 1))
        log_step = math.log(self.lr * keep) - self.growth * (k + 1) * math.log(rate)
        return math.exp(min(log_step, _LARGEST_LOG)), keep


def largest_step(tolerance: Tensor | float) -> float:
    """The step past which a lead of `tolerance` wins whatever the logits were."""
    least = float(tolerance.min()) if isinstance(tolerance, Tensor) else tolerance
    return -10 * NEVER / least if least else math.inf


@torch.no_grad()
def mirror_step(
    logits: Tensor,
    q: Tensor,
    divergence: Divergence,
    step: float,
    keep: float = 1.0,
    tolerance: Tensor | float = 0.0,
) -> Tensor:
    """The p that maximises eta * (<q, p> - tau * sum v(p)) - D(p, softmax(logits)) in each row.

    Args:
        logits: The current policy [n, A].
        q: Action values [n, A], -inf for illegal actions.
        divergence: D, and its v.
        step: eta / (1 + eta * tau).
        keep: 1 / (1 + eta * tau).
        tolerance: A number or [n, 1]. Actions this close to the best count as tied with it, or
            a growing step would blow rounding error up into a preference.

    Returns:
        Finite float64 logits [n, A]. Illegal actions have probability 0.
    """
    step, size = min(step, largest_step(tolerance)), max(_BLOCK_CELLS // q.shape[1], 1)
    margins = torch.as_tensor(tolerance, dtype=torch.float64, device=q.device).expand(len(q), 1)
    stepped = q.new_empty(q.shape, dtype=torch.float64)
    for rows in (slice(start, start + size) for start in range(0, len(q), size)):
        illegal = q[rows] == -math.inf
        gain = q[rows].double() - q[rows].amax(-1, keepdim=True)
        gain.masked_fill_(gain >= -margins[rows], 0).mul_(step)
        dual = divergence.to_dual(logits[rows].double().masked_fill(illegal, -math.inf))
        dual = gain.add_(dual, alpha=keep).masked_fill_(illegal, -math.inf)
        stepped[rows] = divergence.to_logits(dual.sub_(dual.amax(-1, keepdim=True)))
    return stepped


def mirror_loss(policy: Policy, batch: Batch, target: Tensor) -> Tensor:
    """The weighted cross-entropy from `target` logits [n, A] to the policy on `batch`.

    Lowering it fits a network to a `mirror_step`. Unlike the policy gradient, its gradient does
    not vanish where the network is confidently wrong.
    """
    log = batch.outputs(policy).log_softmax(-1)
    wanted = target.softmax(-1).to(log)
    return batch.total(-(wanted * log.masked_fill(log == -math.inf, 0)).sum(-1))


def mirror_fit(
    policy: Policy,
    batch: Batch,
    target: Tensor,
    steps: int,
    generator: torch.Generator,
    rate: float = 0.05,
) -> None:
    """Lower `mirror_loss` for `steps` steps. A long batch's rows are drawn by their weights."""
    optimiser, part, wanted = Soap(trainable(policy)), batch, target
    weights = torch.ones(len(target)) if batch.weights is None else batch.weights.cpu()
    cumulative = weights.double().cumsum(0)
    for step in range(steps):
        if len(target) > _FIT_ROWS:
            drawn = torch.rand(_FIT_ROWS, generator=generator, dtype=torch.float64)
            rows = torch.searchsorted(cumulative, drawn * cumulative[-1]).to(target.device)
            t = batch.t[rows] if isinstance(batch.t, Tensor) else batch.t
            part, wanted = Batch(batch.x[rows], batch.q[rows], t), target[rows]
        with torch.enable_grad():
            loss = mirror_loss(policy, part, wanted)
            require_finite(loss)
            gradients = torch.autograd.grad(loss, optimiser.parameters, materialize_grads=True)
        optimiser.step(gradients, rate * min((step + 1) / 4, 1 - step / steps))
