import json
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import dynpg_torch as dp
from dynpg_torch.policies import Stack
from dynpg_torch.policies.blueprint import describe, find
from dynpg_torch.policies.part import PARTS
from dynpg_torch.policies.saving import _checksum

FIXTURES = Path(__file__).parents[2] / "fixtures" / "policies_v1"
FILE = Path("p.safetensors")


def test_a_loaded_policy_is_the_saved_one(make_case, kind):
    case = make_case(kind)
    dp.save_policy(case.policy, FILE)
    state = torch.get_rng_state()
    loaded = dp.load_policy(FILE, case.own)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(loaded.state_dict(), case.policy.state_dict(), rtol=0, atol=0)
    obs, _, t = case.batch(60)
    for deterministic in (True, False):
        mine, theirs = (
            policy.act(obs, t, None, deterministic, torch.Generator().manual_seed(0))
            for policy in (loaded, case.policy)
        )
        np.testing.assert_array_equal(mine, theirs, strict=True)
    dp.save_policy(loaded, "again.safetensors")
    assert Path("again.safetensors").read_bytes() == FILE.read_bytes()


def test_version_1_files_still_act_as_they_did(make_case, kind):
    policy = dp.load_policy(FIXTURES / f"{kind}.safetensors", make_case(kind).own)
    recorded = json.loads((FIXTURES / "actions.json").read_text())[kind]
    obs = recorded["obs"]
    if isinstance(obs, dict):
        obs = {int(key) if key.isdigit() else key: part for key, part in obs.items()}
    np.testing.assert_allclose(policy.act(obs, recorded["t"]), recorded["actions"], atol=1e-5)


def test_every_part_is_in_some_kind(make_case, kinds):
    blueprints = [describe(make_case(kind).policy) for kind in kinds]
    used = {entry["part"] for each in blueprints for entry in find(each, "part").values()}
    assert used | {"Scaler"} == set(PARTS)  # a Network builds its own Scaler


def test_loading_imports_nothing_heavy():
    script = (
        "import sys, dynpg_torch as dp;"
        f"dp.load_policy({str(FIXTURES / 'unfinished_stack.safetensors')!r}).act([0.0] * 5, 0);"
        "assert not {'lightning', 'numba', 'gymnasium'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_stack_takes_one_tensor_for_each_weight(make_case):
    policy = make_case("unfinished_stack").policy
    policy.network = Stack([policy.network.at(0)] * 300)
    dp.save_policy(policy, FILE)
    assert load_file(FILE)["network.networks.body.layers.0.weight"].shape == (300, 6, 9)
    assert dp.load_policy(FILE).horizon == 300


def test_an_own_network_must_be_passed_and_is_left_alone(make_case):
    case = make_case("own_stack")
    dp.save_policy(case.policy, FILE)
    before = case.own[0].weight.clone()
    dp.load_policy(FILE, case.own)
    assert torch.equal(case.own[0].weight, before) and case.own.training
    with pytest.raises(ValueError, match=r"your own network \(Sequential\).*network=module"):
        dp.load_policy(FILE)
    case.own[2] = nn.ReLU()
    with pytest.raises(ValueError, match="shapes match, but its outputs differ"):
        dp.load_policy(FILE, case.own)
    case.own[-1] = nn.Linear(8, 4)
    with pytest.raises(ValueError, match="do not fit the Sequential.*size mismatch"):
        dp.load_policy(FILE, case.own)
    with pytest.raises(ValueError, match="leave out `network`"):
        dp.load_policy(FIXTURES / "table.safetensors", case.own)


def test_tied_and_half_precision_weights_come_back(make_case):
    policy = make_case("indexed_mlp").policy
    shared = nn.Linear(3, 3)
    policy.network.body = body = nn.Sequential(nn.Embedding(7, 3), shared, shared)
    dp.save_policy(policy.bfloat16(), FILE)
    loaded = dp.load_policy(FILE, body.float())
    assert torch.equal(loaded(range(7)).logits, policy.bfloat16()(range(7)).logits)


@given(st.floats(0, 1, exclude_max=True))
def test_a_cut_or_changed_file_is_refused(share):
    whole = (FIXTURES / "timed_table.safetensors").read_bytes()
    FILE.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ValueError, match="truncated|empty"):
        dp.load_policy(FILE)
    changed = bytearray(whole)
    changed[-1 - int(share * 500)] ^= 1
    FILE.write_bytes(changed)
    with pytest.raises(ValueError, match="damaged"):
        dp.load_policy(FILE)


def rewrite(old, new):
    """Edit a file's header as a newer release might have written it."""
    source = FIXTURES / "table.safetensors"
    with safe_open(source, "pt") as file:
        ((key, text),) = file.metadata().items()
    header, tensors = json.loads(text.replace(old, new)), load_file(source)
    header["checksum"] = _checksum(header["policy"], tensors)
    save_file(tensors, FILE, {key: json.dumps(header)})


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: FILE.write_text("state,action\n0,1\n"), "not a policy file"),
        (lambda: torch.save({}, FILE), "such as a checkpoint"),
        (lambda: FILE.write_bytes(pickle.dumps({"a": 1})), "pickle"),
        (lambda: save_file({"w": torch.ones(1)}, FILE), "safetensors file, but not a policy"),
        (lambda: rewrite('"version": 1', '"version": 2'), "newer format version 2"),
        (lambda: rewrite('"Table"', '"os.system"'), "'os.system', which this release does not"),
        (lambda: rewrite('{"value": 7}', '{"value": 8}'), "do not fit its own header"),
        (lambda: rewrite('{"value": 7}', '{"value": 10000000000000}'), "GB of memory"),
    ],
)
def test_a_foreign_file_gets_its_cause(write, message):
    write()
    with pytest.raises(ValueError, match=message):
        dp.load_policy(FILE)


def test_a_file_past_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setenv("DYNPG_MAX_GB", "1e-7")
    with pytest.raises(ValueError, match="table.safetensors needs"):
        dp.load_policy(FIXTURES / "table.safetensors")


def test_a_failed_write_leaves_the_previous_file(make_case):
    FILE.write_bytes(b"earlier")
    mode, limits = FILE.stat().st_mode, resource.getrlimit(resource.RLIMIT_FSIZE)
    policy = make_case("timed_table").policy
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            dp.save_policy(policy, FILE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert FILE.read_bytes() == b"earlier" and os.listdir() == [FILE.name]
    dp.save_policy(policy, FILE)
    assert FILE.stat().st_mode == mode


def test_a_solution_is_not_a_policy(random_mdp):
    with pytest.raises(ValueError, match="pass its .policy"):
        dp.save_policy(dp.solve(random_mdp(horizon=2)), FILE)
