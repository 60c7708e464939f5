"""A loss function and its parameters, seen as a function of one flat float64 vector."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

LossFn = Callable[[], Tensor]
Params = Tensor | nn.Module | Iterable[Tensor]
_SHORT_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class CannotTell(Exception):
    """The evidence supports no exponent. The message says why."""


@dataclass(frozen=True)
class Point:
    """Parameters `x` [d], with the loss and the gradient [d] there."""

    x: Tensor
    loss: float
    gradient: Tensor
    norm: float

    @property
    def finite(self) -> bool:
        """Whether the loss and the gradient are both finite."""
        return math.isfinite(self.loss) and math.isfinite(self.norm)


def trainable(params: Params) -> list[Tensor]:
    """List the distinct tensors in `params` that require a gradient."""
    if isinstance(params, nn.Module):
        params = params.parameters()
    listed = [params] if isinstance(params, Tensor) else list(params)
    if not all(isinstance(p, Tensor) and p.is_floating_point() for p in listed):
        raise ValueError("params must be a module, a real tensor or an iterable of real tensors.")
    if not (found := [p for p in dict.fromkeys(listed) if p.requires_grad]):
        raise ValueError(
            "params holds no tensor that requires a gradient. Pass the module itself, or tensors "
            "made with requires_grad=True; an iterator is empty after its first use."
        )
    return found


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Join tensors into one new vector [d], outside autograd."""
    return torch.cat([tensor.detach().to_dense().reshape(-1) for tensor in tensors])


def assign(params: list[Tensor], x: Tensor) -> None:
    """Copy a vector [d] into the tensors, unseen by any graph that the user is holding."""
    for parameter, values in zip(params, x.split([p.numel() for p in params]), strict=True):
        parameter.data.copy_(values.view_as(parameter))


def check_loss(loss: Any) -> Tensor:
    """Return `loss` if it is a differentiable scalar, else say what is wrong."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise ValueError(
            "loss_fn must return a tensor with one element, computed from params by "
            "differentiable torch operations. Reduce it with .mean(), and do not call .item()."
        )
    return loss


def flat_gradient(loss: Any, params: list[Tensor]) -> Tensor:
    """Differentiate a scalar loss into one vector [d], leaving every ``.grad`` alone."""
    gradients = torch.autograd.grad(check_loss(loss), params, allow_unused=True)
    if all(gradient is None for gradient in gradients):
        raise ValueError("The loss does not depend on params. Pass the tensors that loss_fn uses.")
    pairs = zip(params, gradients, strict=True)
    return flatten(torch.zeros_like(p) if gradient is None else gradient for p, gradient in pairs)


class _InFloat64(TorchFunctionMode):
    """Hands every torch function a float64 stand-in for each shorter float tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.stand_ins = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is Tensor.float:
            func = Tensor.double
        widened = {name: self.widen(value) for name, value in (kwargs or {}).items()}
        return func(*map(self.widen, args), **widened)

    def widen(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in _SHORT_FLOATS:
            if value not in self.stand_ins:
                self.stand_ins[value] = value.detach().double().requires_grad_(value.requires_grad)
            return self.stand_ins[value]
        if type(value) in (list, tuple):
            return type(value)(map(self.widen, value))
        return torch.float64 if value is torch.float32 else value


class Objective:
    """Evaluates ``loss_fn`` at any vector. It writes to `params`: use it inside `untouched`.

    Attributes:
        start: The parameters as they were given, [d].
        eps: The relative rounding error of an evaluation.
        evaluations: The number of calls so far.
    """

    def __init__(self, loss_fn: LossFn, params: list[Tensor]) -> None:
        self.start = flatten(params).double()
        self.eps = max(torch.finfo(p.dtype).eps for p in params)
        self.evaluations = 0
        self._loss_fn, self._params = loss_fn, params
        self._mode: _InFloat64 | None = None

    def __call__(self, x: Tensor) -> Point:
        """Evaluate the loss and its gradient at `x` [d]."""
        self.evaluations += 1
        params = self.load(x)
        with self._mode or nullcontext():
            loss = self._loss_fn()
        gradient = flat_gradient(loss, params).double()
        return Point(x, loss.item(), gradient, gradient.norm().item())

    def load(self, x: Tensor) -> list[Tensor]:
        """Write `x` [d] to the parameters or their stand-ins, and return those."""
        params = self._params if self._mode is None else self._mode.widen(self._params)
        assign(params, x)
        return params

    def widen(self, reference: Point) -> None:
        """Compute in float64 from now on, if that reproduces the gradient at `reference`.

        Seven digits are too few to tell a flat minimum from an ill-conditioned one. TorchScript
        and custom autograd functions bypass the stand-ins, and keep their own precision.
        """
        wide_eps = torch.finfo(torch.float64).eps
        if self.eps == wide_eps:
            return
        self._mode = _InFloat64()
        try:
            error = (self(reference.x).gradient - reference.gradient).norm().item()
        except (RuntimeError, TypeError, ValueError):
            error = math.inf
        if error <= self.eps ** (1 / 3) * reference.norm:
            self.eps = wide_eps
        else:
            self._mode = None


def random_direction(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a vector [d] with entries of size about 1, none of them near 0."""
    uniform = torch.rand(len(like), generator=generator, dtype=like.dtype) * 2 - 1
    return (uniform + 0.5 * uniform.sign()).to(like.device)


def typical_size(*vectors: Tensor) -> float:
    """The largest root-mean-square entry of the vectors, or 1 if they are all near the origin."""
    size = max(vector.norm().item() / math.sqrt(len(vector)) for vector in vectors)
    return size if size > 0.01 else 1.0
