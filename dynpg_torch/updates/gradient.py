"""The plain gradient step, through autograd."""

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
