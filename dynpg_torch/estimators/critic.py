"""DynAC's critic on a simulator: the value of a state under the policy trained so far."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dynpg_torch.policies import Network, Observations
from dynpg_torch.policies.build import RANKED, mlp_network, own_network
from dynpg_torch.problems.stepper import apply
from dynpg_torch.updates.descent import Descent, scaled_inputs


class TableCritic(nn.Module):
    """One value for each of `states` observations."""

    values: Tensor

    def __init__(self, states: int) -> None:
        super().__init__()
        self.register_buffer("values", torch.zeros(states, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        """Values [n] of packed observations."""
        return self.values.cpu()[x]

    def fit(self, x: Tensor, targets: Tensor, descent: Descent) -> None:
        """Set each observed state's value to the mean of its `targets` [n]."""
        x, targets = x.to(self.values.device), targets.to(self.values)
        self.values.scatter_reduce_(0, x, targets, "mean", include_self=False)


class NeuralCritic(nn.Module):
    """A network fitted to standardised values. If it has several outputs, their mean is used."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        """Values [n] of packed observations, at steps `t` [n] if it depends on time."""
        return apply(self.network, x, t).reshape(len(x), -1).double().mean(1)

    def fit(self, x: Tensor, targets: Tensor, descent: Descent, t: Tensor | None = None) -> None:
        """Regress on `targets` [n] at shuffled observations `x`."""
        inputs = scaled_inputs(self.network, x, t)
        std, mean = torch.std_mean(targets, correction=0)
        self.network.shift.fill_(mean)
        self.network.gain.fill_(std)
        scaled = ((targets - mean) / std.clamp_min(1e-300)).to(inputs.device, torch.float32)

        def loss(outputs: Tensor, rows: slice) -> Tensor:
            return (outputs.reshape(len(outputs), -1).mean(1) - scaled[rows]).square().mean()

        descent.run(self.network.body, inputs, loss)


Critic = TableCritic | NeuralCritic


def neural_critic(
    observations: Observations,
    kind: str | nn.Module,
    hidden: Sequence[int],
    horizon: int | None = None,
) -> NeuralCritic:
    """An MLP or a copy of the user's module as a critic. With a `horizon` it takes the time too."""
    if isinstance(kind, nn.Module):
        return NeuralCritic(own_network(observations, kind, "critic", horizon=horizon))
    return NeuralCritic(mlp_network(observations, 1, hidden, "silu", 0, horizon, RANKED))
