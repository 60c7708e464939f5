"""DynAC's critic on replayed transitions: a network whose last layer is solved exactly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dynpg_torch.estimators.readouts import Readout
from dynpg_torch.estimators.visits import Visits, running_sums
from dynpg_torch.policies import MLP, Network, Observations
from dynpg_torch.policies.networks import TIME_FEATURES
from dynpg_torch.updates.descent import Descent

# Targets follow an episode while its actions were the best, each step with this much weight.
_TRACE, _TRACE_STEPS = 0.9, 8
_FIRST_GAIN, _FLOOR, _WIDEST = 0.4, 0.01, 256


class Backup:
    """Bellman targets along the episodes of one replay.

    Args:
        visits: The replay.
        readout: How outputs stand for Q on it.
        rewards: What is earned at each row [n].
        discount: The weight of the next step's value.
        horizon: If given, values depend on time and end there.
    """

    def __init__(
        self,
        visits: Visits,
        readout: Readout,
        rewards: Tensor,
        discount: float,
        horizon: int | None,
    ) -> None:
        self.readout, self.rewards, self.moved = readout, rewards.float(), ~visits.last
        self.discount, self.goes_on = discount, ~(visits.last if horizon else visits.terminal)
        if horizon:
            self.goes_on |= visits.cut
        steps = torch.tensor(1 / (1 - discount) if discount < 1 else torch.inf)
        steps = steps.minimum(horizon - visits.t) if horizon else steps
        # No value can lie outside these, so errors cannot feed on themselves without bound.
        self.low = steps * self.rewards.min().clamp_max(0)
        self.high = steps * self.rewards.max().clamp_min(0)

    def __call__(self, outputs: Tensor) -> Tensor:
        """Targets [n] for the actions taken, if the future is greedy in `outputs` [c, n]."""
        best, agreed = self.readout.best(outputs)
        values = best.clamp(self.low, self.high) * self.goes_on
        # What a later action lost by being only near the best is not this action's fault.
        taken = values - (best - self.readout.taken(outputs, slice(None))) * agreed
        errors = self.rewards + self.discount * values.roll(-1) - taken
        carry = (agreed & self.moved).roll(-1) * (self.discount * _TRACE)
        return (taken + running_sums(errors, carry, _TRACE_STEPS)).clamp(self.low, self.high)


class ActionCritic(nn.Module):
    """Q for all actions. Gradient steps shape the features; stages refit only the last layer.

    A stage is then one closed-form regression, free of the noise of gradient steps, and costs
    two passes over stored features.

    Args:
        observations: The encoder of the observation space.
        width: The number of outputs.
        hidden: The layer widths.
        activation: The layers' activation.
        horizon: If given, Q also depends on the time step.
    """

    def __init__(
        self,
        observations: Observations,
        width: int,
        hidden: Sequence[int],
        activation: str,
        horizon: int | None,
    ) -> None:
        super().__init__()
        self.network = spread_network(observations, width, hidden, activation, horizon)

    @property
    def _layers(self) -> Any:
        assert isinstance(self.network.body, MLP)
        return self.network.body.layers

    def inputs(self, visits: Visits) -> Tensor:
        """What the body is given [n, ...] at each row."""
        return self.network.inputs(visits.x, visits.clock)

    @torch.no_grad()
    def outputs(self, visits: Visits) -> Tensor:
        """The outputs [c, n] at each row."""
        return self.network(visits.x, visits.clock).T.contiguous()

    @torch.no_grad()
    def whiten(self, inputs: Tensor) -> None:
        """Turn the untrained first layer so that it sees a Box's `inputs` [n, ...] uncorrelated.

        What decides a good action is often a small difference between inputs that move together.
        """
        first, kind = self._layers[0], self.network.observations.spec["kind"]
        if kind == "box" and first.in_features <= _WIDEST:
            centred = (inputs - inputs.mean(0)).flatten(1)
            variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
            # An input that has not varied yet must not be magnified.
            variances = variances.where(variances > 1e-4, 1) + _FLOOR + len(axes) / len(centred) / 2
            first.weight.copy_(first.weight @ (axes * variances.rsqrt()) @ axes.T)

    def shape_features(
        self, inputs: Tensor, rows: Tensor, targets: Tensor, readout: Readout, descent: Descent
    ) -> None:
        """Take gradient steps towards `targets` [n] at the shuffled `rows` of `inputs` [n, ...]."""
        network, head = self.network, self._layers[-1]
        std, mean = torch.std_mean(targets[rows], correction=0)
        if not std > 1e-5 * mean.abs():
            return
        with torch.no_grad():
            head.weight.mul_(network.gain / std)
            head.bias.mul_(network.gain).sub_(mean * readout.level[:, 0]).div_(std)
            network.gain.fill_(std)
        scaled = (targets[rows] - mean) / std

        def loss(outputs: Tensor, part: slice) -> Tensor:
            return (readout.taken(outputs.T, rows[part]) - scaled[part]).square().mean()

        descent.run(network.body, inputs[rows], loss)

    @torch.no_grad()
    def run_stages(self, inputs: Tensor, outputs: Tensor, backup: Backup, stages: int) -> Tensor:
        """Put `stages` steps in front of the future that `outputs` [c, n] value.

        Returns:
            The new outputs [c, n].
        """
        readout, head = backup.readout, self._layers[-1]
        ridge = readout.ridge(self._layers[:-1](inputs if inputs.dim() < 3 else inputs.flatten(1)))
        for _ in range(stages):
            targets = backup(outputs)
            mean = targets @ ridge.moved / ridge.moved.sum()
            weights = ridge.fit(targets - mean)
            outputs = torch.addmm(mean * readout.level, weights, ridge.features.T)
        weight, bias = ridge.layer(weights)
        head.weight.copy_(weight)
        head.bias.copy_(bias + mean * readout.level[:, 0])
        self.network.gain.fill_(1)
        return outputs


def spread_network(
    observations: Observations,
    width: int,
    hidden: Sequence[int],
    activation: str,
    horizon: int | None,
    spreads: int = 0,
) -> Network:
    """An MLP whose hidden units are varied enough to serve as features before any training."""
    indexed = observations.states is not None and horizon is None
    size = torch.Size(observations.shape).numel() + (TIME_FEATURES if horizon else 0)
    body = MLP(size, width, hidden, activation, indexed)
    first, *others = (
        layer for layer in [*body.layers][:-1] if isinstance(layer, nn.Linear | nn.Embedding)
    )
    if isinstance(first, nn.Linear):
        active = size if observations.states is None else 1 + TIME_FEATURES
        nn.init.normal_(first.weight, std=_FIRST_GAIN / active**0.5)
        nn.init.normal_(first.bias, std=0.5)
    for layer in others:
        nn.init.orthogonal_(layer.weight, 2**0.5)
    return Network(observations, body, indexed, spreads, horizon)
