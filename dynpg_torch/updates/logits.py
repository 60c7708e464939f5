"""The natural-gradient fit for discrete actions: logits regressed on centred Q."""

import math
from functools import partial

import torch
from torch import Tensor

from dynpg_torch.policies import MLP, Network, Table
from dynpg_torch.updates.descent import Descent, scaled_inputs

# The fit's logits are soft, so that it can weigh actions. The policy's are this much sharper.
_SHARPNESS = 256.0
_UNIT_ROWS = 8192
# A state's weight falls with this power of its advantages' size: 2 is best against noise, and 1
# for placing a boundary. The size's log is held to a range round that of the mean.
_DAMPING, _LOG_SIZES = 1.5, (-1.5, 4.0)
_SIZE_WIDTH, _SIZE_SHARE, _SIZE_RATE = 16, 0.2, 0.03


def fit_logits(
    network: Network | Table, x: Tensor, actions: Tensor, q: Tensor, descent: Descent
) -> bool:
    """Move the policy towards the best of the actions tried in each state.

    Args:
        network: The policy's network, changed in place.
        x: Packed observations [n, ...], shuffled.
        actions: The indices [K, n] of the actions tried. They may repeat.
        q: Their sampled values [K, n].
        descent: The size of a network's fit. A table is solved exactly.

    Returns:
        Whether the choice of action mattered anywhere.
    """
    # Dropping ties scales all of a state's advantages alike, so its best action stays the best.
    rows = (q.amax(0) > q.amin(0)).nonzero()[:, 0]
    if len(rows) < (1 if isinstance(network, Table) else 2):
        return False
    x, actions, q = x[rows], actions[:, rows], q[:, rows]
    advantages = q - q.mean(0)
    advantages /= advantages.abs().mean()
    if isinstance(network, Table):
        _fill_table(network, x, actions, advantages)
    else:
        _regress(network, x, actions, advantages, descent)
    return True


def _fill_table(table: Table, x: Tensor, actions: Tensor, advantages: Tensor) -> None:
    states, rows = x.unique(return_inverse=True)
    means = advantages.new_full((len(states) * table.actions,), float(advantages.min()) - 1)
    cells = (rows * table.actions + actions).flatten()
    means.scatter_reduce_(0, cells, advantages.flatten(), "mean", include_self=False)
    table.logits[states] = _SHARPNESS * means.view(len(states), -1).to(table.logits)


def _regress(
    network: Network, x: Tensor, actions: Tensor, advantages: Tensor, descent: Descent
) -> None:
    inputs = scaled_inputs(network, x)
    actions, advantages = actions.to(inputs.device), advantages.to(inputs.device, torch.float32)
    with torch.no_grad():
        logits = network.body(inputs[:_UNIT_ROWS]).T.gather(0, actions[:, :_UNIT_ROWS])
    # The unit is the sampled difference between the two leading actions: the noise to be beaten.
    leading = advantages[:, :_UNIT_ROWS].gather(0, logits.topk(2, 0).indices)
    differences = (leading[0] - leading[1]).abs()
    unit = float(differences.sum() / differences.count_nonzero().clamp_min(1))
    scale = _kept_scale(logits.float(), advantages[:, :_UNIT_ROWS], 2 / max(unit, 0.05))
    targets, shares = advantages * scale, _state_weights(network, inputs, advantages, descent)

    def loss(outputs: Tensor, rows: slice, guide: Tensor | None = None) -> Tensor:
        logits = outputs.T.gather(0, actions[:, rows]).float()
        guide = logits.detach() if guide is None else guide.T.gather(0, actions[:, rows]).float()
        # Actions near the best count most. Weights ignore the sampled Q, so they add no bias.
        weights = (guide.amax(0) - guide).square_().add_(1).reciprocal_()
        errors = logits - targets[:, rows]
        errors = errors - (weights * errors.detach()).sum(0) / weights.sum(0)
        return (weights * shares[rows] * errors.square()).mean()

    descent.run(network.body, inputs, loss, lambda guide: partial(loss, guide=guide))
    network.gain.fill_(_SHARPNESS)


def _state_weights(
    network: Network, inputs: Tensor, advantages: Tensor, descent: Descent
) -> Tensor:
    """Weights [n] that keep a few states with huge advantages from ruling the fit.

    The size is predicted from the state, as a weight that saw the sampled Q would bias the fit.
    """
    width = network.observations.states if network.indexed else inputs[0].numel()
    sizer = MLP(width or 1, 1, [_SIZE_WIDTH], "silu", network.indexed)
    sizer.to(inputs.device, torch.float32)
    inputs, sizes = inputs if network.indexed else inputs.float(), advantages.abs().mean(0)

    def loss(logs: Tensor, rows: slice) -> Tensor:
        return (logs[:, 0] + sizes[rows] * (-logs[:, 0]).clamp_max(20).exp()).mean()

    steps = math.ceil(_SIZE_SHARE * descent.steps)
    Descent(steps, descent.batch, _SIZE_RATE).run(sizer, inputs, loss)
    with torch.no_grad():
        weights = (-_DAMPING * sizer(inputs)[:, 0].float().clamp(*_LOG_SIZES)).exp()
    return weights / weights.mean()


def _kept_scale(logits: Tensor, advantages: Tensor, usual: float) -> float:
    """The scale at which `logits` [K, n] already predict `advantages`, kept near the `usual`.

    A fit that had to rescale the logits first would lose much of its warm start.
    """
    centred = logits - logits.mean(0)
    products = (centred * advantages).sum(0)
    if products.sum() <= 4 * products.norm():
        return usual
    return min(max(float(centred.square().sum() / products.sum()), usual / 2), usual * 16)
