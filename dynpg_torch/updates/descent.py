"""Fitting a network to a fixed batch by minibatch descent."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dynpg_torch.policies import Network
from dynpg_torch.updates.soap import Soap

_WARM_UP = 10
_SCALER_ROWS = 16_384
# The fits that a search may try, from the most thorough to the gentlest: factors on the steps and
# on the rate. Noisy targets call for a gentle fit, which keeps what earlier stages learned.
_LADDER = ((4, 1.0), (1, 1.0), (1, 1 / 4), (1, 1 / 16))
_HELD_SHARE, _MOST_HELD, _FEWEST_HELD = 1 / 8, 32_768, 64

Loss = Callable[[Tensor, slice], Tensor]


def trainable(module: nn.Module) -> list[Tensor]:
    """The parameters that take gradients."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def require_finite(loss: Tensor) -> None:
    """Stop training if `loss` is NaN or infinite."""
    if not math.isfinite(loss.detach()):
        raise ValueError(
            f"The loss is {float(loss.detach())}, so training stopped. Check that the network "
            "never returns NaN and that rewards are not huge, or lower lr."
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
        search: Try gentler and longer fits too, and keep the one that does best on held-out rows.
        taken: The steps taken so far.
        gradient_norm: The norm of the last step's gradient.
    """

    steps: int
    batch: int
    rate: float
    search: bool = False
    taken: int = 0
    gradient_norm: float = 0.0

    def run(
        self,
        body: nn.Module,
        inputs: Tensor,
        loss: Loss,
        loss_near: Callable[[Tensor], Loss] | None = None,
        enough: float = 0.0,
    ) -> None:
        """Lower `loss(outputs, rows)`, going round shuffled `inputs` [n, ...] in slices.

        A loss that weighs its terms by the outputs cannot compare two fits. `loss_near(outputs)`
        then gives the loss with its weights fixed by those outputs. A search ends at a loss of
        `enough`.
        """
        held = min(int(_HELD_SHARE * len(inputs)), _MOST_HELD)
        if not self.search or held < _FEWEST_HELD:
            self._descend(body, inputs, loss, self.steps, self.rate)
            return
        start, rows = copy.deepcopy(body.state_dict()), slice(len(inputs) - held, None)

        def attempt(rung: int) -> tuple[Tensor, dict[str, Tensor]]:
            body.load_state_dict(start)
            longer, gentler = _LADDER[rung]
            self._descend(body, inputs[:-held], loss, self.steps * longer, self.rate * gentler)
            with torch.no_grad():
                return body(inputs[rows]), copy.deepcopy(body.state_dict())

        def beats(first: Tensor, second: Tensor, margin: float = 0.0) -> bool:
            judge = loss if loss_near is None else loss_near((first + second) / 2)
            return bool(judge(first, rows) < (1 - margin) * judge(second, rows))

        usual = attempt(1)
        if loss(usual[0], rows) <= enough:
            return
        gentle = attempt(2)
        best, rung = (gentle, 3) if beats(gentle[0], usual[0]) else (usual, 0)
        # A longer fit is dear, and can only help where the error is not mostly noise.
        if rung or beats(usual[0], gentle[0], 0.01):
            further = attempt(rung)
            best = further if beats(further[0], best[0]) else best
        body.load_state_dict(best[1])

    def _descend(
        self, body: nn.Module, inputs: Tensor, loss: Loss, steps: int, rate: float
    ) -> None:
        optimiser = Soap(trainable(body))
        parts = math.ceil(len(inputs) / self.batch)
        body.train()
        for step in range(steps):
            part = step % parts
            rows = slice(part * len(inputs) // parts, (part + 1) * len(inputs) // parts)
            with torch.enable_grad():
                value = loss(body(inputs[rows]), rows)
                require_finite(value)
                gradients = torch.autograd.grad(value, optimiser.parameters, materialize_grads=True)
            shape = min(1, (step + 1) / _WARM_UP, 1.3 * (1 - step / steps))
            optimiser.step(gradients, rate * shape)
        body.eval()
        self.taken += steps
        self.gradient_norm = float(nn.utils.get_total_norm(gradients))
