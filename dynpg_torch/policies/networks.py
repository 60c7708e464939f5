"""Neural networks for one time step, or for all of them at once."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from dynpg_torch.policies.observations import Observations
from dynpg_torch.policies.part import Part
from dynpg_torch.runtime.memory import require_memory

ACTIVATIONS = {"tanh": nn.Tanh, "silu": nn.SiLU, "relu": nn.ReLU, "softplus": nn.Softplus}
TIME_FEATURES = 2


class MLP(Part):
    """A perceptron from floats [n, inputs] to [n, outputs]. It starts with outputs of zero.

    With `indexed`, it takes indices [n] and acts as on their one-hot codes, without forming them.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        indexed: bool = False,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; use one of {list(ACTIVATIONS)}.")
        self.inputs, self.outputs, self.hidden = inputs, outputs, list(hidden)
        self.activation, self.indexed = activation, indexed
        weights = sum((a + 1) * b for a, b in pairwise([inputs, *hidden, outputs]))
        require_memory(4 * weights, f"A network of {weights:,} weights", "Use narrower layers")
        layers: list[nn.Module] = []
        for i, (a, b) in enumerate(pairwise([inputs, *hidden, outputs])):
            layers += [ACTIVATIONS[activation]()] if i else []
            layers.append(nn.Embedding(a, b) if indexed and not i else nn.Linear(a, b))
        self.layers = nn.Sequential(*layers)
        for parameter in layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        """Outputs [n, outputs]."""
        return self.layers(x if self.indexed else x.flatten(1))


class Scaler(Part):
    """Standardises inputs [n, *shape]. It is the identity until `fit` is called."""

    mean: Tensor
    std: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = list(shape)
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("std", torch.ones(self.shape))

    @torch.no_grad()
    def fit(self, x: Tensor) -> None:
        """Take the mean and spread of `x` [n, *shape]. A constant input keeps its old spread."""
        std, mean = torch.std_mean(x.double(), dim=0, correction=0)
        varies = std > 1e-6 * mean.abs()
        self.mean.copy_(mean)
        self.std.copy_(torch.where(varies.to(self.std.device), std.to(self.std), self.std))

    def forward(self, x: Tensor) -> Tensor:
        """Standardised inputs [n, *shape], in the scaler's dtype."""
        return ((x - self.mean) / self.std).to(self.mean.dtype)


def _sorted_rows(x: Tensor) -> Tensor:
    """NumPy sorts short rows several times faster, but cannot be traced or differentiated."""
    plain = type(x) is Tensor and x.is_cpu and x.dtype in (torch.float32, torch.float64)
    if not plain or torch.is_grad_enabled() or x.requires_grad or torch.compiler.is_compiling():
        return x.sort(1).values
    return torch.from_numpy(np.sort(x.numpy(), 1))


class Network(Part):
    """Packed observations to an action head's outputs: features, scaling, then `body`.

    Args:
        observations: The encoder of the observation space.
        body: An `MLP` or the user's own module.
        indexed: Pass a Discrete observation to `body` as an index, not one-hot.
        spreads: For Gaussian actions, their number: that many learned log standard deviations
            are appended to the body's outputs.
        horizon: If given, the body also gets two features of the time step.
        ranked: The body also gets this many of a flat observation's entries in sorted order,
            taken from both ends. A small network is slow to learn a maximum by itself.

    Attributes:
        shift: Added to the body's outputs, after `gain`.
        gain: Multiplies the body's outputs, so that it can work near unit scale.
    """

    shift: Tensor
    gain: Tensor

    def __init__(
        self,
        observations: Observations,
        body: nn.Module,
        indexed: bool = False,
        spreads: int = 0,
        horizon: int | None = None,
        ranked: int = 0,
    ) -> None:
        super().__init__()
        self.observations, self.body = observations, body
        self.indexed, self.spreads, self.horizon, self.ranked = indexed, spreads, horizon, ranked
        shape = [observations.shape[0] + ranked] if ranked else observations.shape
        self.scaler = Scaler([] if indexed else shape)
        self.log_std = nn.Parameter(torch.zeros(spreads)) if spreads else None
        self.register_buffer("shift", torch.zeros(spreads or 1))
        self.register_buffer("gain", torch.ones(spreads or 1))

    def _features(self, x: Tensor) -> Tensor:
        x = self.observations.features(x)
        if not self.ranked:
            return x
        ordered = _sorted_rows(x)
        if self.ranked == x.shape[1]:
            return torch.cat([x, ordered], 1)
        high, low = self.ranked - self.ranked // 2, self.ranked // 2
        return torch.cat([x, ordered[:, -high:].flip(1), ordered[:, :low]], 1)

    def fit_scaler(self, x: Tensor) -> None:
        """Fit the input scaling to packed observations `x`. One-hot codes need none."""
        if self.observations.states is None:
            self.scaler.fit(self._features(x))

    def inputs(self, x: Tensor, t: Tensor | int | None = None) -> Tensor:
        """What `body` is given for packed observations, at one time step or at steps [n]."""
        if not self.indexed:
            x = self.scaler(self._features(x))
        if self.horizon is not None:
            left = (self.horizon - torch.as_tensor(t, device=x.device)).expand(x.shape[0]).float()
            # The second feature tells the last few steps apart, where policies change fastest.
            clock = torch.stack([left / self.horizon, left.log() / math.log(self.horizon + 1)], 1)
            x = torch.cat([x.flatten(1), (2 * clock - 1).to(x.dtype)], 1)
        return x

    def forward(self, x: Tensor, t: Tensor | int | None = None) -> Tensor:
        """Outputs [n, k] for packed observations, at one time step or at steps [n]."""
        outputs = self.body(self.inputs(x, t)) * self.gain + self.shift
        if self.log_std is None:
            return outputs
        return torch.cat([outputs, self.log_std.to(outputs.dtype).expand_as(outputs)], 1)
