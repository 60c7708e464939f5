"""Polyak's heavy ball as a torch optimiser."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT


class HeavyBall(Optimizer):
    """Steps by ``x' = x - lr * grad + momentum * (x - x_previous)``.

    ``torch.optim.SGD`` accumulates gradients and multiplies their sum by the current step size.
    This class accumulates moves, so an old gradient keeps the step size it was taken with. The
    two agree only while the step size is constant.

    Args:
        params: Parameters or parameter groups.
        lr: The step size. A scheduler may change it.
        momentum: The share of the last move that is repeated, in [0, 1).
        maximize: Climb the objective instead of descending it.
    """

    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0.5, *, maximize: bool = False
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "maximize": maximize})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, after checking its settings."""
        settings = self.defaults | param_group
        if not 0 <= settings["lr"] < math.inf:
            raise ValueError(f"lr must be finite and at least 0, got {settings['lr']}.")
        if not 0 <= settings["momentum"] < 1:
            raise ValueError(f"momentum must lie in [0, 1), got {settings['momentum']}.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move every parameter that has a gradient, and return the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            step_size = group["lr"] if group["maximize"] else -group["lr"]
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if "move" not in state:
                    state["move"] = torch.zeros_like(parameter)
                state["move"].mul_(group["momentum"]).add_(parameter.grad, alpha=step_size)
                parameter.add_(state["move"])
        return loss
