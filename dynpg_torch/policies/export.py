"""A policy as one ONNX or torch.export file, which acts without this library."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from dynpg_torch.policies.actions import DiscreteActions
from dynpg_torch.policies.graph import ActGraph, example_obs
from dynpg_torch.policies.policy import Policy
from dynpg_torch.policies.saving import check_policy
from dynpg_torch.runtime.files import replacing
from dynpg_torch.runtime.memory import require_memory

# Protobuf cannot write a message of 2 GiB, and the graph needs some room too.
ONNX_MAX_BYTES = 2e9


def export_policy(policy: Policy, path: str | os.PathLike[str], mask: bool = False) -> None:
    """Write `policy.act` as one file for ONNX Runtime (`.onnx`) or plain PyTorch (`.pt2`).

    The inputs are a batch `obs` of any size from 1 and `t` (int64, one per row), which a
    stationary policy ignores. The output `action` is the likeliest action, in the problem's own
    space. Input scaling, action bounds and a tabular problem's mask are inside.

    Args:
        policy: Such as `model.policy`.
        path: The file. Its ending picks the format.
        mask: Add a third input `mask` (bool [n, A]) for a simulator's or environment's legal
            actions.
    """
    check_policy(policy)
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"{path} must end in .onnx (ONNX) or .pt2 (torch.export).")
    if mask and not isinstance(policy.actions, DiscreteActions):
        raise ValueError("A mask applies to discrete actions only; leave it out.")
    size = sum(tensor.nbytes for tensor in (*policy.parameters(), *policy.buffers()))
    require_memory(2 * size, "Exporting this policy", "Use save_policy")
    if suffix == ".onnx" and size > ONNX_MAX_BYTES:
        raise ValueError(
            f"The policy has {size / 1e9:.3g} GB of weights, and one ONNX file holds at most "
            f"{ONNX_MAX_BYTES / 1e9:.3g} GB. Export it to a .pt2 file."
        )
    if suffix == ".onnx" and find_spec("onnxscript") is None:
        raise ValueError("ONNX export needs two more packages: pip install onnx onnxscript")
    with _quiet():
        program = _trace(policy, mask)
        with replacing(path) as draft, draft.open("wb") as file:
            if suffix == ".onnx":
                file.write(_to_onnx(program))
            else:
                torch.export.save(program, file)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporters' remarks on their own internals, which users cannot act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _trace(policy: Policy, mask: bool) -> ExportedProgram:
    # An example of one row would fix the batch size at 1.
    inputs = [example_obs(policy.observations, 2), torch.zeros(2, dtype=torch.int64)]
    if mask:
        inputs.append(torch.ones(2, policy.actions.n, dtype=torch.bool))
    graph, batch = ActGraph(policy), torch.export.Dim("batch", min=1)
    try:
        with torch.no_grad():
            program = torch.export.export(
                graph, tuple(inputs), dynamic_shapes=[{0: batch}] * len(inputs), strict=False
            )
    except RuntimeError as error:
        raise ValueError(
            "torch.export cannot trace the policy's network. It must not branch on its input's "
            f"values or fix the batch size (write x.shape[0], not len(x)). {_first_line(error)}"
        ) from error
    # Stack traces would carry this machine's paths into the file.
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    return program


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """Softplus from plain operators, as ONNX Runtime has none in float64."""
    from onnxscript import opset18 as op

    constants: list[Any] = [1.0, float(beta), float(threshold)]
    one, scale, limit = (op.CastLike(value, x) for value in constants)
    scaled = op.Mul(x, scale)
    curved = op.Div(op.Log(op.Add(one, op.Exp(op.Min(scaled, limit)))), scale)
    return op.Where(op.Greater(scaled, limit), x, curved)


def _to_onnx(program: ExportedProgram) -> bytes:
    names = list(program.graph_signature.user_inputs)
    try:
        converted: Any = torch.onnx.export(
            program,
            output_names=["action"],
            dynamic_shapes=[{0: "batch"}] * len(names),
            custom_translation_table={torch.ops.aten.softplus.default: _softplus},
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(
            "The policy's network has no ONNX form; export it to a .pt2 file. "
            f"{_first_line(error.__cause__ or error)}"
        ) from error
    return converted.model_proto.SerializeToString()


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
