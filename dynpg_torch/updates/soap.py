"""Adam in the eigenbasis of each weight matrix's gradients, after Vyas et al.'s SOAP.

Small networks fitted to a fixed batch are badly conditioned, and this needs several times fewer
steps than Adam there.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.98
_REFRESH = 32
_WIDEST = 256
# Layers with more inputs than this take smaller steps, so that their outputs move no faster.
_NARROW = 32


class _Basis:
    """The eigenvectors of one side of a matrix's gradient covariance."""

    def __init__(self, size: int, like: Tensor) -> None:
        self.covariance = like.new_zeros(size, size) if size <= _WIDEST else None
        self.vectors: Tensor | None = None

    def watch(self, gradient: Tensor, refresh: bool) -> None:
        if self.covariance is not None:
            self.covariance.addmm_(gradient, gradient.T, beta=_MEMORY)
            if refresh:
                vectors = torch.linalg.eigh(self.covariance.double().nan_to_num(0, 0, 0))[1]
                self.vectors = vectors.to(gradient.dtype)


class _Moments:
    """One parameter's running moments, kept in the rotated basis."""

    def __init__(self, parameter: Tensor) -> None:
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        self.first = torch.zeros_like(parameter, dtype=dtype)
        self.sides: list[_Basis] = []
        self.pace = 1.0
        if parameter.dim() > 1:
            self.first = self.first.flatten(1)
            self.sides = [_Basis(size, self.first) for size in self.first.shape]
            self.pace = min(1.0, math.sqrt(_NARROW / self.first.shape[1]))
        self.second = torch.zeros_like(self.first)

    def _rotate(self, matrix: Tensor, back: bool = False) -> Tensor:
        left, right = (side.vectors for side in self.sides) if self.sides else (None, None)
        if left is not None:
            matrix = (left if back else left.T) @ matrix
        return matrix if right is None else matrix @ (right.T if back else right)

    def direction(self, gradient: Tensor, refresh: bool) -> Tensor:
        gradient = gradient.reshape(self.first.shape).to(self.first.dtype)
        if self.sides:
            plain = self._rotate(self.first, back=True) if refresh else None
            self.sides[0].watch(gradient, refresh)
            self.sides[1].watch(gradient.T, refresh)
            self.first = self.first if plain is None else self._rotate(plain)
        gradient = self._rotate(gradient)
        self.first.lerp_(gradient, 1 - _MOMENTUM)
        self.second.lerp_(gradient.square(), 1 - _MEMORY)
        return self._rotate(self.first / self.second.sqrt().add_(1e-8), back=True)


class Soap:
    """The optimiser for one fit of `parameters`. It is not kept between fits."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self.moments = [_Moments(parameter) for parameter in self.parameters]
        self.steps = 0

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        """Move each parameter against its gradient."""
        self.steps += 1
        refresh = self.steps % _REFRESH == 0 or self.steps.bit_count() == 1
        rate *= math.sqrt(1 - _MEMORY**self.steps) / (1 - _MOMENTUM**self.steps)
        for parameter, gradient, moments in zip(
            self.parameters, gradients, self.moments, strict=True
        ):
            direction = moments.direction(gradient, refresh)
            parameter.sub_(direction.view(parameter.shape), alpha=rate * moments.pace)
