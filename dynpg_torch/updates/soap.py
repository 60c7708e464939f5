"""Adam in the eigenbasis of each weight matrix's gradients, after Vyas et al.'s SOAP.

Small networks fitted to a fixed batch are badly conditioned, and this needs fewer steps than
Adam there.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.98
_WATCH_EVERY, _REFRESH_EVERY = 4, 32
_WIDEST = 256
# Layers with more inputs than this take smaller steps, so that their outputs move no faster.
_NARROW = 32


class _Basis:
    """The eigenvectors of a matrix's gradient covariances, on each side that is not too wide."""

    def __init__(self, like: Tensor) -> None:
        self.covariances = [like.new_zeros(n, n) if n <= _WIDEST else None for n in like.shape]
        self.forth: list[Tensor | None] = [None, None]
        self.back: list[Tensor | None] = [None, None]

    def watch(self, gradient: Tensor) -> None:
        for covariance, side in zip(self.covariances, (gradient, gradient.T), strict=True):
            if covariance is not None:
                covariance.addmm_(side, side.T, beta=_MEMORY**_WATCH_EVERY)

    def refresh(self) -> None:
        for side, covariance in enumerate(self.covariances):
            if covariance is not None:
                vectors = torch.linalg.eigh(covariance.double().nan_to_num(0, 0, 0))[1]
                vectors = vectors.to(covariance.dtype)
                pair = (vectors, vectors.T) if side else (vectors.T, vectors)
                self.forth[side], self.back[side] = pair


def _between(sides: Sequence[Tensor | None], matrix: Tensor) -> Tensor:
    left, right = sides
    matrix = matrix if left is None else left.mm(matrix)
    return matrix if right is None else matrix.mm(right)


class Soap:
    """The optimiser for one fit of `parameters`. It is not kept between fits.

    The moments of all parameters share flat tensors, as a step's cost is its number of calls.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters, self.steps = list(parameters), 0
        like = self.parameters[0]
        dtype = torch.promote_types(like.dtype, torch.float32)
        sizes = [parameter.numel() for parameter in self.parameters]
        flats = like.new_zeros(4, sum(sizes), dtype=dtype)
        self.gradient, self.first, self.second, self.direction = flats
        shapes = [(len(p), -1) if p.dim() > 1 else (-1,) for p in self.parameters]
        self.gradients, self.firsts, _, self.directions = (
            [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]
            for flat in flats
        )
        self.bases = {i: _Basis(g) for i, g in enumerate(self.gradients) if g.dim() > 1}

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        """Move each parameter against its gradient."""
        self.steps += 1
        refresh = self.steps % _REFRESH_EVERY == 0 or self.steps.bit_count() == 1
        for i, (gradient, slot) in enumerate(zip(gradients, self.gradients, strict=True)):
            if gradient.shape != slot.shape or gradient.dtype != slot.dtype:
                gradient = gradient.reshape(slot.shape).to(slot.dtype)
            if (basis := self.bases.get(i)) is not None:
                if refresh or self.steps % _WATCH_EVERY == 0:
                    basis.watch(gradient)
                if refresh:
                    momentum = _between(basis.back, self.firsts[i])
                    basis.refresh()
                    self.firsts[i].copy_(_between(basis.forth, momentum))
                gradient = _between(basis.forth, gradient)
            slot.copy_(gradient)
        self.first.lerp_(self.gradient, 1 - _MOMENTUM)
        self.second.lerp_(self.gradient.square_(), 1 - _MEMORY)
        torch.div(self.first, self.second.sqrt().add_(1e-8), out=self.direction)
        # Momentum turned into a new basis can land where the second moment is still 0.
        self.direction.clamp_(-2, 2)
        rate *= math.sqrt(1 - _MEMORY**self.steps) / (1 - _MOMENTUM**self.steps)
        for i, (parameter, move) in enumerate(zip(self.parameters, self.directions, strict=True)):
            pace = 1.0
            if i in self.bases:
                move = _between(self.bases[i].back, move)
                pace = min(1.0, math.sqrt(_NARROW / move.shape[1]))
            move = move if move.shape == parameter.shape else move.view(parameter.shape)
            parameter.sub_(move, alpha=rate * pace)
