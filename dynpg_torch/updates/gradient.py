"""Plain gradient steps through autograd, with any torch optimiser and scheduler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def descend(loss: Tensor, optimizer: torch.optim.Optimizer) -> float:
    """Take one optimiser step down `loss`, and return the gradient's norm."""
    optimizer.zero_grad()
    loss.backward()
    groups = optimizer.param_groups
    norm = torch.nn.utils.get_total_norm(
        [p.grad for group in groups for p in group["params"] if p.grad is not None]
    )
    if not norm.isfinite():
        raise ValueError(
            f"The loss is {float(loss.detach())} and its gradient's norm {float(norm)}. Check the "
            "rewards and observations for NaN or huge values, or lower lr."
        )
    optimizer.step()
    return float(norm)


class Optimisation:
    """An optimiser and its scheduler, stepped together.

    Args:
        parameters: What to train.
        lr: The step size of plain gradient descent, which is used if there is no `optimizer`.
        optimizer: A function from parameters to a torch optimiser.
        scheduler: A function from the optimiser to a torch scheduler.
        state: What `state` returned, to carry on from there.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        lr: float,
        optimizer: Callable[..., Any] | None = None,
        scheduler: Callable[..., Any] | None = None,
        state: Sequence[Any] = (),
    ) -> None:
        made = optimizer(parameters) if optimizer else torch.optim.SGD(parameters, float(lr))
        if not isinstance(made, torch.optim.Optimizer) or isinstance(made, torch.optim.LBFGS):
            raise ValueError(
                "optimizer must return a torch optimiser that needs no closure, as "
                "`lambda p: torch.optim.Adam(p, 0.1)` does."
            )
        if any(group.get("maximize") for group in made.param_groups):
            raise ValueError("The optimiser is given a loss to minimise: leave out maximize.")
        self.parts = [made, *([scheduler(made)] if scheduler else [])]
        for part, saved in zip(self.parts, state, strict=False):
            part.load_state_dict(saved)

    @staticmethod
    def check(update: str, lr: Any, optimizer: Any, scheduler: Any) -> None:
        """Refuse settings that would have no effect beside one another."""
        if update != "gradient" and (optimizer or scheduler):
            raise ValueError(f"The {update} update takes no optimizer or scheduler: use lr.")
        if optimizer and lr:
            raise ValueError("Your optimizer sets its own step size: leave out lr.")

    def descend(self, loss: Tensor) -> float:
        """Take one step down `loss`, and return the gradient's norm."""
        norm = descend(loss, self.parts[0])
        for scheduler in self.parts[1:]:
            scheduler.step()
        return norm

    def state(self) -> list[Any]:
        """The optimiser's and the scheduler's state."""
        return [part.state_dict() for part in self.parts]
