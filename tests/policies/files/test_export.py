import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dynpg_torch as dp
from dynpg_torch.policies import Stack, export
from dynpg_torch.policies.graph import ActGraph, StackGraph

ONLY_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["dynpg_torch", "lightning", "gymnasium", "numba", "safetensors"]))
import torch
for name, batches in torch.load("batches.pt").items():
    act = torch.export.load(f"{name}.pt2").module()
    for inputs, expected in batches:
        torch.testing.assert_close(act(*inputs), expected, msg=name)
"""


def batches(case, mask=False):
    """Exported inputs and `act`'s answers: one row, mixed steps, and each step by itself."""
    for n, step in [(1, None), (97, None), *((5, t) for t in range(case.policy.horizon or 0))]:
        obs, flat, t = case.batch(n)
        t = t if step is None else np.full(n, step)
        inputs = {"obs": flat, "t": t}
        if mask:
            shape = (n, case.policy.actions.n)
            inputs["mask"] = np.random.default_rng(0).random(shape).argsort() > 0
        yield inputs, case.policy.act(obs, t, inputs.get("mask"))


def masked(kind):
    return kind in ("unfinished_stack", "greedy_tables")


def test_torch_alone_acts_as_every_kind_of_policy(make_case, kinds):
    saved = {}
    for kind in kinds:
        case = make_case(kind)
        dp.export_policy(case.policy, f"{kind}.pt2", mask=masked(kind))
        assert b"graph.py" not in Path(f"{kind}.pt2").read_bytes()
        saved[kind] = [
            ([*map(torch.tensor, inputs.values())], torch.tensor(expected))
            for inputs, expected in batches(case, masked(kind))
        ]
    torch.save(saved, "batches.pt")
    subprocess.run([sys.executable, "-c", ONLY_TORCH], check=True)


@pytest.mark.filterwarnings("error")
def test_onnx_runtime_acts_as_the_policy(make_case, kind):
    case = make_case(kind)
    dp.export_policy(case.policy, "p.onnx", mask=masked(kind))
    assert os.listdir() == ["p.onnx"] and b"graph.py" not in Path("p.onnx").read_bytes()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession("p.onnx", options)
    for inputs, expected in batches(case, masked(kind)):
        (actions,) = session.run(["action"], inputs)
        np.testing.assert_allclose(actions, expected, atol=1e-5, strict=True)
    for bad in faults(case.policy, inputs):
        with pytest.raises(Exception, match="out of data bounds|[Ii]nvalid ind"):
            session.run(None, inputs | bad)


def faults(policy, inputs):
    if policy.horizon:
        yield from ({"t": np.full_like(inputs["t"], t)} for t in (-1, policy.horizon))
    if inputs["obs"].dtype != np.uint8:
        outside = np.nan if inputs["obs"].dtype.kind == "f" else -3
        yield {"obs": np.full_like(inputs["obs"], outside)}
    if "mask" in inputs:
        yield {"mask": inputs["mask"] & False}


def test_the_graph_refuses_what_act_refuses(make_case, kind):
    case = make_case(kind)
    inputs, _ = next(batches(case, masked(kind)))
    for bad in faults(case.policy, inputs):
        with pytest.raises((IndexError, RuntimeError), match="out of (range|bounds|DATA bounds)"):
            ActGraph(case.policy)(*map(torch.tensor, (inputs | bad).values()))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40))
def test_blocks_give_the_stacks_outputs_for_any_steps(make_case, steps):
    stack, t = make_case("unfinished_stack").policy.network, torch.tensor(steps)
    x = torch.randn(len(t), 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(StackGraph(stack)(x, t), stack(x, t))


@pytest.mark.parametrize("horizon", [1, 7, 100])
def test_the_rows_computed_do_not_grow_with_the_horizon(horizon):
    rows = []
    layer = nn.Linear(1, 1).requires_grad_(False)
    layer.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    t = torch.cat([torch.arange(horizon), torch.zeros(300 - horizon, dtype=torch.int64)])
    StackGraph(Stack([layer] * horizon))(torch.zeros(300, 1), t)
    assert 300 <= sum(rows) <= 600


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) * (1 if x.sum() > 0 else -1)


def test_what_cannot_be_exported_gets_its_cause(make_case, monkeypatch):
    Path("p.pt2").write_bytes(b"earlier")
    policy = make_case("timed_gaussian").policy
    with pytest.raises(ValueError, match="must end in .onnx"):
        dp.export_policy(policy, "p.pt")
    with pytest.raises(ValueError, match="discrete actions only"):
        dp.export_policy(policy, "p.pt2", mask=True)
    monkeypatch.setattr(export, "ONNX_MAX_BYTES", 100)
    with pytest.raises(ValueError, match="Export it to a .pt2"):
        dp.export_policy(policy, "p.onnx")
    policy.network.body = Branching(9, 4).double()
    with pytest.raises(ValueError, match="must not branch"):
        dp.export_policy(policy, "p.pt2")
    assert Path("p.pt2").read_bytes() == b"earlier"
