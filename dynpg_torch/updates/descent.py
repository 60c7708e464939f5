"""Fitting a network to a fixed batch by minibatch descent."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dynpg_torch.policies import Network
from dynpg_torch.updates.soap import Soap

_WARM_UP = 10
_SCALER_ROWS = 16_384


def trainable(module: nn.Module) -> list[Tensor]:
    """The parameters that take gradients."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def require_finite(loss: Tensor) -> None:
    """Stop training if `loss` is NaN or infinite."""
    if not math.isfinite(loss.detach()):
        raise ValueError(
            f"The loss is {float(loss.detach())}, so training stopped. Check that the network "
            "never returns NaN and that rewards are not huge, or lower step_size."
        )


def scaled_inputs(network: Network, x: Tensor, t: Tensor | None = None) -> Tensor:
    """Fit the input scaling to shuffled observations, and return the body's inputs for them."""
    x = x.to(network.gain.device)
    network.fit_scaler(x[:_SCALER_ROWS])
    parts = (slice(i, i + _SCALER_ROWS) for i in range(0, len(x), _SCALER_ROWS))
    return torch.cat([network.inputs(x[rows], None if t is None else t[rows]) for rows in parts])


@dataclass
class Descent:
    """A fit's size, and what it did.

    Attributes:
        steps: Gradient steps a fit.
        batch: Rows a step.
        rate: The peak step size. It warms up, then falls to 0.
        taken: The steps taken so far.
        gradient_norm: The norm of the last step's gradient.
    """

    steps: int
    batch: int
    rate: float
    taken: int = 0
    gradient_norm: float = 0.0

    def run(self, body: nn.Module, inputs: Tensor, loss: Callable[[Tensor, slice], Tensor]) -> None:
        """Lower `loss(outputs, rows)`, going round shuffled `inputs` [n, ...] in slices."""
        optimiser = Soap(trainable(body))
        parts = math.ceil(len(inputs) / self.batch)
        body.train()
        for step in range(self.steps):
            part = step % parts
            rows = slice(part * len(inputs) // parts, (part + 1) * len(inputs) // parts)
            with torch.enable_grad():
                value = loss(body(inputs[rows]), rows)
                require_finite(value)
                gradients = torch.autograd.grad(value, optimiser.parameters, materialize_grads=True)
            shape = min(1, (step + 1) / _WARM_UP, 1.3 * (1 - step / self.steps))
            optimiser.step(gradients, self.rate * shape)
        body.eval()
        self.taken += self.steps
        self.gradient_norm = float(nn.utils.get_total_norm(gradients))
