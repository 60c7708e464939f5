"""Rerun a LightningModule's training step for its loss alone."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dynpg_torch.diagnostics.isolation import Journal

_PLAIN = (Tensor, bool, int, float, str, type(None))


class NoLoss(Exception):
    """The training step skipped this batch."""


class Replay:
    """Calls ``training_step`` on a copy of the module that shares only its tensors.

    Whatever else the step changes (counters, lists, environments, private generators) belongs to
    the copy. The copy logs nothing, and its optimisers do nothing. Writes to the shared tensors
    are for the caller's `Journal` to undo.
    """

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._trainer = trainer
        self._originals = list(module.modules())
        held = [value for part in self._originals for value in vars(part).values()]
        shared = [*module.parameters(), *module.buffers(), *held]
        memo: dict[int, Any] = {id(x): x for x in shared if isinstance(x, Tensor)}
        memo[id(trainer)] = trainer
        self._copy = copy.deepcopy(module, memo)
        self._copy.trainer = trainer
        self._parts = list(self._copy.modules())
        self._generators = [x for x in memo.values() if isinstance(x, torch.Generator)]
        self._takes_index = len(inspect.signature(module.training_step).parameters) > 1
        for part in self._parts:
            if isinstance(part, LightningModule):
                vars(part).update(log=_nothing, log_dict=_nothing, print=_nothing)
                # torch.compile stores these on the instance, bound to the original.
                for name in ("forward", "training_step"):
                    vars(part).pop(name, None)
        vars(self._copy).update(
            manual_backward=lambda loss, *_, **__: loss.backward(),
            optimizers=lambda *_, **__: _idle(module.optimizers(use_pl_optimizer=False)),
            lr_schedulers=lambda: _idle(module.lr_schedulers()),
        )

    def copies(self, module: LightningModule) -> bool:
        """Whether `module` still has the submodules that were copied."""
        return list(module.modules()) == self._originals

    def loss(self, batch: Any, index: int, seed: int, journal: Journal) -> Tensor:
        """The loss of `batch`: what the step returns, or what it first calls backward on.

        Args:
            batch: The batch, which is not changed.
            index: Its index in the epoch.
            seed: Seeds the copy's own torch generators.
            journal: Notes the step's writes to shared tensors and generators.
        """
        self._catch_up()
        for offset, generator in enumerate(self._generators):
            generator.manual_seed(seed * len(self._generators) + offset)
        batch = apply_to_collection(batch, Tensor, torch.clone, allow_frozen=True)
        arguments = (batch, index) if self._takes_index else (batch,)
        with self._tensors_kept(), self._trainer.precision_plugin.forward_context(), journal:
            if self._copy.automatic_optimization:
                output = self._copy.training_step(*arguments)
            else:
                output = _until_backward(lambda: self._copy.training_step(*arguments))
        loss = output if output is None or isinstance(output, Tensor) else output.get("loss")
        if loss is None:
            raise NoLoss
        return loss

    def _catch_up(self) -> None:
        for part, original in zip(self._parts, self._originals, strict=True):
            part._parameters.update(original._parameters)
            part._buffers.update(original._buffers)
            for name, value in vars(original).items():
                if isinstance(value, _PLAIN):
                    vars(part)[name] = value
                elif type(value) is list and all(isinstance(x, _PLAIN) for x in value):
                    vars(part)[name] = value.copy()

    @contextmanager
    def _tensors_kept(self) -> Iterator[None]:
        """Undo ``zero_grad``, ``toggle_optimizer`` and ``p.data = ...`` on shared parameters."""
        kept = [(p, p.data, p.grad, p.requires_grad) for p in self._copy.parameters()]
        for parameter, *_ in kept:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, data, grad, requires_grad in kept:
                if parameter.data_ptr() != data.data_ptr():
                    parameter.data = data
                parameter.grad, parameter.requires_grad = grad, requires_grad


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Idle:
    """Stands in for an optimiser or a scheduler, and changes nothing."""

    zero_grad = staticmethod(_nothing)

    def __init__(self, real: Any) -> None:
        self._real = real
        self.optimizer = self
        self.param_groups = [dict(group) for group in getattr(real, "param_groups", [])]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def step(self, closure: Any = None, **_: Any) -> Any:
        return closure() if callable(closure) else None


def _idle(real: Any) -> Any:
    if isinstance(real, list):
        return [_Idle(one) for one in real]
    return None if real is None else _Idle(real)


class _Backward(Exception):
    """Carries the loss out of a manual training step."""


class _StopAtBackward(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is Tensor.backward:
            raise _Backward(args[0])
        return func(*args, **(kwargs or {}))


def _until_backward(step: Callable[[], Any]) -> Tensor | None:
    try:
        with _StopAtBackward():
            step()
    except _Backward as stop:
        return stop.args[0]
    return None
