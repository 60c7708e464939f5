"""Moving an actor to the actions that a critic rates best."""

import math

import torch
from torch import Tensor, nn

from dynpg_torch.policies import MLP, GaussianActions, Network, Table
from dynpg_torch.policies.tables import NEVER
from dynpg_torch.updates.descent import Descent

# Logits are this many times an advantage of ordinary size, so sampling is all but greedy.
_SHARPNESS = 32.0
# A raw action this large is within 0.5% of its bound.
_SATURATED = 3.0
_LOG_STD = -3.0


def rank_actions(table: nn.Module, q: Tensor) -> None:
    """Make a table greedy in `q` [T, S, A], and rank the rest for when a mask bans the best."""
    assert isinstance(table, Table)
    ranks = q.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    table.logits.copy_(NEVER * ranks.double().view_as(table.logits))


@torch.no_grad()
def copy_logits(actor: Network, critic: Network, q: Tensor) -> None:
    """The natural-gradient step in closed form: logits become the critic's centred Q [A, n]."""
    actor.load_state_dict(critic.state_dict())
    assert isinstance(actor.body, MLP)
    size = float((q - q.mean(0)).abs().mean()) or 1.0
    for parameter in actor.body.layers[-1].parameters():
        parameter.sub_(parameter.mean(0)).div_(size)
    actor.gain.fill_(_SHARPNESS)


def imitate_values(actor: Network, inputs: Tensor, q: Tensor, descent: Descent) -> None:
    """Fit the actor's softmax to a sharp one of `q` [n, A], which is -inf where illegal."""
    illegal = q == -math.inf
    gaps = q.amax(1, keepdim=True) - q
    stakes = gaps.masked_fill(illegal, 0).amax(1)
    size = stakes.mean().clamp_min(1e-30)
    wanted = (-8 * gaps / size).softmax(1) * (stakes / size).sqrt()[:, None]

    def loss(outputs: Tensor, rows: slice) -> Tensor:
        logs = outputs.masked_fill(illegal[rows], -math.inf).log_softmax(1)
        return -(wanted[rows] * logs.masked_fill(illegal[rows], 0)).sum(1).mean()

    descent.run(actor.body, inputs, loss)
    actor.gain.fill_(_SHARPNESS)


def imitate_actions(
    actor: Network,
    head: GaussianActions,
    inputs: Tensor,
    best: Tensor,
    stakes: Tensor,
    descent: Descent,
) -> None:
    """Regress the actor's mean on the `best` actions [n, m], weighted by `stakes` [n]."""
    bounded = (head.high - head.low).isfinite().flatten()
    raw = head.to_raw(best).float()
    raw = torch.where(bounded, raw.clamp(-_SATURATED, _SATURATED), raw)
    gain = raw.square().mean(0).sqrt().clamp_min(1e-3).where(~bounded, 1)
    actor.gain.copy_(gain)
    assert actor.log_std is not None
    actor.log_std.data.copy_(gain.log() + _LOG_STD)
    targets = torch.where(bounded, raw.tanh(), raw / gain)
    weights = (stakes / stakes.mean().clamp_min(1e-30)).sqrt()[:, None]

    def loss(outputs: Tensor, rows: slice) -> Tensor:
        # Each error's slope is (action - target), so a saturated action can still come back.
        errors = torch.where(bounded, outputs.tanh(), outputs).detach() - targets[rows]
        return (weights[rows] * errors * outputs).mean()

    descent.run(actor.body, inputs, loss)
