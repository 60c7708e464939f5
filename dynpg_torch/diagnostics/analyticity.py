"""Check that a loss is an analytic function of its parameters, operation by operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dynpg_torch.diagnostics import operations
from dynpg_torch.diagnostics.isolation import untouched
from dynpg_torch.diagnostics.objective import LossFn, Params, check_loss, trainable

Kind = Literal["non-analytic", "singular", "unknown"]


@dataclass(frozen=True, order=True)
class Finding:
    """An operation between the parameters and the loss that is not known to be analytic.

    Attributes:
        kind: "non-analytic" for a kink or a jump; "singular" if it is analytic except at a point,
            as a square root is at 0; "unknown" if it is in none of our tables.
        operation: torch's name for it.
        where: The submodule that ran it, or "loss_fn".
    """

    kind: Kind
    operation: str
    where: str


@dataclass(frozen=True)
class Analyticity:
    """The findings of `check_analyticity`."""

    findings: tuple[Finding, ...]

    @property
    def analytic(self) -> bool | None:
        """True with no findings, False with a non-analytic one, otherwise None."""
        if any(finding.kind == "non-analytic" for finding in self.findings):
            return False
        return None if self.findings else True

    def __str__(self) -> str:
        lines = [f"{found.kind}: {found.operation} in {found.where}" for found in self.findings]
        return "\n".join(lines) or "Every operation on the parameters is analytic."


def check_analyticity(loss_fn: LossFn, params: Params) -> Analyticity:
    """Run ``loss_fn`` once, and name each operation that may break analyticity.

    Only operations that depend on `params` and feed the loss count, so clamping the data or
    computing an accuracy on the side does not. Parameters, buffers and generators are restored.

    Args:
        loss_fn: Returns the scalar loss.
        params: The module, tensor or tensors that the loss depends on. With a module, findings
            carry the names of its submodules.
    """
    tensors = trainable(params)
    names = {m: name for name, m in params.named_modules()} if isinstance(params, nn.Module) else {}
    tracer = _Tracer(tensors, names)
    hooks = nn.modules.module
    with (
        untouched(tensors) as journal,
        hooks.register_module_forward_pre_hook(tracer.enter_module),
        hooks.register_module_forward_hook(tracer.leave_module, always_call=True),
        journal,
        tracer,
        # oneDNN runs a whole recurrent layer as one opaque operation.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
    ):
        loss = check_loss(loss_fn())
    custom = _custom_functions(loss)
    findings = tracer.history(loss)
    if findings is None and not custom:
        raise ValueError("The loss does not depend on params. Pass the tensors that loss_fn uses.")
    return Analyticity(tuple(sorted((findings or frozenset()) | tracer.escaped | custom)))


class _Tracer(TorchDispatchMode):
    """Tags each tensor computed from the parameters with the findings on the way to it."""

    def __init__(self, params: list[Tensor], names: dict[nn.Module, str]) -> None:
        super().__init__()
        self.escaped: set[Finding] = set()
        self._names = names
        self._places = ["loss_fn"]
        # Keyed by storage, so that a write through a view reaches its base. The tensor is kept,
        # so that no later one reuses the address.
        self._tags: dict[int, tuple[Tensor, frozenset[Finding]]] = {
            _address(p): (p, frozenset()) for p in params
        }

    def enter_module(self, module: nn.Module, _inputs: Any) -> None:
        name, kind = self._names.get(module), type(module).__name__
        self._places.append(f"{name} ({kind})" if name else kind)

    def leave_module(self, *_: Any) -> None:
        self._places.pop()

    def history(self, tensor: Tensor) -> frozenset[Finding] | None:
        """The findings behind `tensor`, or None if it does not depend on the parameters."""
        tag = self._tags.get(_address(tensor))
        return None if tag is None else tag[1]

    def __torch_dispatch__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.__name__.split(".")[0].removesuffix("_")
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        histories = [found for x in inputs if (found := self.history(x)) is not None]
        # torch.distributions validates its arguments with _is_all_true.
        if not histories or name in operations.SHAPE_ONLY or name == "_is_all_true":
            return result

        findings = frozenset().union(*histories)
        if name == "_local_scalar_dense":
            # Python may branch on the value, or compute with it out of our sight.
            self.escaped |= findings or {Finding("unknown", "item", self._places[-1])}
        elif kind := _classify(name, args, kwargs, result):
            findings |= {Finding(kind, name.strip("_"), self._places[-1])}
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                self._tags[_address(output)] = (output, findings)
        return result


def _address(tensor: Tensor) -> int:
    is_stored = tensor.layout == torch.strided and tensor.numel() > 0
    return tensor.untyped_storage().data_ptr() if is_stored else id(tensor)


def _classify(name: str, args: tuple, kwargs: dict, result: Any) -> Kind | None:
    if name == "pow":
        power = torch.as_tensor(args[1])
        is_whole = not power.requires_grad and bool((power % 1 == 0).all())
        return None if is_whole or not getattr(args[0], "requires_grad", False) else "singular"
    if name in ("linalg_vector_norm", "norm"):
        order = args[1] if len(args) > 1 else 2
        return "singular" if order > 0 and order % 2 == 0 else "non-analytic"
    if kwargs.get("rounding_mode") or (
        name == "_to_copy" and args[0].is_floating_point() and not result.is_floating_point()
    ):
        return "non-analytic"
    if name in operations.ANALYTIC:
        return None
    if name in operations.SINGULAR:
        return "singular"
    return "non-analytic" if name in operations.NON_ANALYTIC else "unknown"


def _custom_functions(loss: Tensor) -> set[Finding]:
    """The autograd Functions behind `loss`, whose insides may be hidden from torch."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    names = {type(node).__name__ for node in seen if isinstance(node, BackwardCFunction)}
    return {Finding("unknown", name.removesuffix("Backward"), "loss_fn") for name in names}
