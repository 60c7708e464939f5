"""The natural gradient of a network, without forming its Fisher matrix."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import linalg
from torch import Tensor

from dynpg_torch.policies import DiscreteActions, Policy
from dynpg_torch.updates.batch import Batch, objective
from dynpg_torch.updates.descent import require_finite, trainable

SAFE_KL = 0.3  # past this a network is too far from linear for its Fisher matrix to hold
_HALVINGS = 12


def natural_gradient(
    policy: Policy, batch: Batch, entropy: float = 0.0, damping: float = 1e-3, iterations: int = 10
) -> tuple[Tensor, Tensor]:
    """Solve (F + damping * c * I) x = g by conjugate gradients.

    F is the Fisher matrix on the batch's weighted rows, and c its curvature along the policy
    gradient g, so `damping` means the same at any scale.

    Returns:
        x and g, flat float64 vectors over the policy's trainable parameters.
    """
    parameters = trainable(policy)
    with torch.enable_grad():
        value = objective(policy, batch, entropy)
        require_finite(value)
        gradient = _flat(torch.autograd.grad(value, parameters, materialize_grads=True))
        fisher = _fisher_product(policy, batch, parameters)
    norm = float(gradient.norm())
    unit = gradient / norm
    curvature = float(unit @ fisher(unit)) if norm else 0.0
    if not curvature > 0:
        return torch.zeros_like(gradient), gradient

    def damped(x: np.ndarray) -> np.ndarray:
        return fisher(torch.from_numpy(x)).numpy() / curvature + damping * x

    system = linalg.LinearOperator((len(unit), len(unit)), damped, dtype=float)
    solved, _ = linalg.cg(system, unit.numpy(), rtol=1e-6, maxiter=iterations)
    return torch.from_numpy(solved) * (norm / curvature), gradient


def natural_step(
    policy: Policy,
    batch: Batch,
    lr: float = math.inf,
    max_kl: float = math.inf,
    entropy: float = 0.0,
    damping: float = 1e-3,
    iterations: int = 10,
) -> float:
    """Add `lr` times the natural gradient to the parameters, and return the gradient's norm.

    With `max_kl`, the step is cut until the policy's mean KL divergence from where it started is
    about that at most. Give `lr`, `max_kl` or both. Any head and any `Batch` will do.
    """
    direction, gradient = natural_gradient(policy, batch, entropy, damping, iterations)
    slope = float(direction @ gradient)
    if not slope > 0:
        return float(gradient.norm())
    with torch.no_grad():
        parameters, before = trainable(policy), batch.outputs(policy)
        mass = float(batch.total(before.new_ones(len(before))))
        size = min(lr, math.sqrt(2 * max_kl * mass / slope))
        start = [parameter.clone() for parameter in parameters]
        for _ in range(_HALVINGS):
            moves = _shaped(size * direction, parameters)
            for parameter, old, move in zip(parameters, start, moves, strict=True):
                parameter.copy_(old + move)
            if max_kl == math.inf:
                break
            if batch.total(_kl(policy, before, batch.outputs(policy))) <= 1.5 * max_kl * mass:
                break
            size /= 2
        else:
            for parameter, old in zip(parameters, start, strict=True):
                parameter.copy_(old)
    return float(gradient.norm())


def _kl(policy: Policy, before: Tensor, after: Tensor) -> Tensor:
    """KL(before, after) [n] between two sets of a head's outputs [n, k]."""
    if isinstance(policy.actions, DiscreteActions):
        old, new = before.log_softmax(-1), after.log_softmax(-1)
        return (old.exp() * (old - new).masked_fill(old == -math.inf, 0)).sum(-1)
    (old_mean, old_log), (mean, log) = before.chunk(2, -1), after.chunk(2, -1)
    spread = (2 * (old_log - log)).exp() + ((mean - old_mean) / log.exp()).square()
    return (log - old_log + (spread - 1) / 2).sum(-1)


def _fisher_product(
    policy: Policy, batch: Batch, parameters: list[Tensor]
) -> Callable[[Tensor], Tensor]:
    """x -> J' H J x, with J the outputs' Jacobian and H the Hessian of the KL in the outputs."""
    outputs = batch.outputs(policy)
    moved = outputs.detach().requires_grad_()
    divergence = batch.total(_kl(policy, outputs.detach(), moved))
    (pull,) = torch.autograd.grad(divergence, moved, create_graph=True)
    # J' u is linear in u, so differentiating it by u gives J x in one backward pass.
    u = torch.zeros_like(outputs, requires_grad=True)
    pulled = torch.autograd.grad(outputs, parameters, u, create_graph=True, allow_unused=True)

    def product(x: Tensor) -> Tensor:
        pairs = zip(pulled, _shaped(x, parameters), strict=True)
        used, parts = zip(*(pair for pair in pairs if pair[0] is not None), strict=True)
        pushed = torch.autograd.grad(used, u, parts, retain_graph=True)
        curved = torch.autograd.grad(pull, moved, pushed, retain_graph=True)
        return _flat(
            torch.autograd.grad(
                outputs, parameters, curved, retain_graph=True, materialize_grads=True
            )
        )

    return product


def _flat(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part.flatten() for part in parts]).cpu().double()


def _shaped(flat: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(p).to(p) for part, p in zip(parts, parameters, strict=True)]
