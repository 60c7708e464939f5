"""Run a user's loss function without leaving a trace."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Journal(TorchFunctionMode):
    """While active, notes the torch generators drawn from and the tensors written in place."""

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.Generator, Tensor] = {}
        self._tensors: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is Tensor.backward:
            raise ValueError("loss_fn must only return the loss, and not call backward.")
        kwargs = kwargs or {}
        generator = kwargs.get("generator")
        if generator is not None and generator not in self._generators:
            self._generators[generator] = generator.get_state()
        for target in _written_by(getattr(func, "__name__", ""), args):
            if isinstance(target, Tensor) and target.is_leaf:
                self.note(target)
        return func(*args, **kwargs)

    def note(self, tensor: Tensor) -> None:
        """Remember a tensor's contents, unless earlier ones are remembered already."""
        if tensor not in self._tensors and tensor.layout == torch.strided:
            # .data is a view that keeps its shape, and whose writes autograd does not see.
            self._tensors[tensor] = (tensor.data, tensor.detach().clone())

    def undo(self) -> None:
        """Put everything noted back, latest first because views overlap."""
        for generator, state in self._generators.items():
            generator.set_state(state)
        for tensor, contents in reversed(self._tensors.values()):
            if not torch.equal(tensor, contents):
                tensor.copy_(contents)


def _written_by(name: str, args: tuple) -> tuple:
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return args[0] if args and name.startswith("_foreach") else args[:1]
    return args[1:3] if name in ("batch_norm", "instance_norm") else ()


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restore the global generators of torch, NumPy and Python after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def untouched(params: list[Tensor]) -> Iterator[Journal]:
    """Restore `params`, their gradients, the called modules' buffers and the generators.

    Yields:
        A journal. Enter it round one call of the loss to cover state held outside modules too.
    """
    journal = Journal()
    buffers: dict[nn.Module, dict[str, Tensor]] = {}

    def note_buffers(module: nn.Module, _inputs: tuple) -> None:
        if module not in buffers:
            buffers[module] = dict(module.named_buffers(recurse=False))
            for buffer in buffers[module].values():
                journal.note(buffer)
            for child in module.children():
                note_buffers(child, ())

    gradients = {parameter: parameter.grad for parameter in params if parameter.is_leaf}
    for parameter in params:
        journal.note(parameter)
    hook = nn.modules.module.register_module_forward_pre_hook(note_buffers)
    try:
        with random_state_kept(), torch.inference_mode(False), torch.enable_grad():
            yield journal
    finally:
        hook.remove()
        journal.undo()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for module, named in buffers.items():
            for name, buffer in named.items():
                setattr(module, name, buffer)
