import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

import dynpg_torch as dp
from dynpg_torch.policies import Stack, make_network, make_policy

BOX = spaces.Box(-1, 1, (3,))
OBSERVATIONS = [
    spaces.Discrete(4, start=-1),
    BOX,
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Box(0, 1, (), np.float64),
    spaces.MultiDiscrete([2, 3], start=[1, 0]),
    spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]),
    spaces.Dict(a=BOX, b=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])),
]
LOW, HIGH = np.float32([-1, 0, -np.inf, -np.inf]), np.float32([0.3, np.inf, 2, np.inf])


def policy_for(observations, actions, steps=None):
    problem = SimpleNamespace(observation_space=observations, action_space=actions)
    torch.manual_seed(0)
    networks = [make_network(problem, "mlp") for _ in range(steps or 1)]
    for network in networks:
        for parameter in network.body.parameters():
            parameter.data.normal_()
    return make_policy(problem, Stack(networks, steps) if steps else networks[0])


@pytest.mark.parametrize("observations", OBSERVATIONS, ids=str)
@pytest.mark.parametrize("actions", [spaces.Discrete(3, start=2), spaces.Box(LOW, HIGH)], ids=str)
def test_one_observation_and_a_batch_give_the_same_actions_in_the_space(observations, actions):
    from gymnasium.vector.utils import concatenate, create_empty_array

    policy = policy_for(observations, actions)
    observations.seed(0)
    singles = [observations.sample() for _ in range(5)]
    batch = concatenate(observations, singles, create_empty_array(observations, 5))
    np.testing.assert_allclose(policy.act(batch), [policy.act(x) for x in singles], atol=1e-4)
    for obs in singles:
        distribution = policy(obs)
        assert actions.contains(policy.act(obs))
        assert actions.contains(policy.act(obs, deterministic=False))
        assert actions.contains(distribution.sample().numpy()[()])
        assert distribution.log_prob(distribution.mode).isfinite()
        np.testing.assert_allclose(distribution.mode.detach(), policy.act(obs), atol=1e-6)


def test_each_row_uses_its_own_time_step():
    policy, obs = policy_for(BOX, BOX, steps=3), torch.randn(6, 3)
    t = torch.tensor([2, 0, 1, 0, 2, 1])
    rows = torch.stack([policy.act(x, int(step)) for x, step in zip(obs, t, strict=True)])
    torch.testing.assert_close(policy.act(obs, t), rows, atol=1e-4, rtol=0)
    assert not torch.allclose(policy.act(obs, 0), policy.act(obs, 1))


def test_sampled_actions_follow_the_distribution():
    policy = policy_for(BOX, spaces.Discrete(4))
    for parameter in policy.parameters():
        parameter.data *= 0.2
    obs, mask, generator = torch.ones(50_000, 3), [1, 1, 0, 1], torch.Generator().manual_seed(0)
    counts = policy.act(obs, mask=mask, deterministic=False, generator=generator).bincount()
    assert counts[2] == 0
    torch.testing.assert_close(counts / 50_000, policy(obs[0], mask=mask).probs, atol=0.01, rtol=0)


def test_two_legal_actions_of_1400_keep_entropy_and_gradients_finite():
    policy, mask = policy_for(BOX, spaces.Discrete(1400)), torch.arange(1400) % 700 == 3
    entropy = policy.actions.entropy(policy.outputs(torch.ones(1, 3), mask=mask))
    (entropy + policy(torch.ones(3), mask=mask).entropy()).backward()
    assert 0 <= entropy <= np.log(2)
    assert all(parameter.grad.isfinite().all() for parameter in policy.parameters())


def test_masking_a_greedy_tables_action_leaves_another(random_mdp):
    policy = dp.solve(random_mdp(horizon=2)).policy
    best = policy.act(0, 0)
    assert policy.act(0, 0, mask=np.arange(3) != best) != best


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "pass t"),
        ((0, 2), "outside this policy's horizon"),
        ((0, -1), "outside this policy's horizon"),
        (([0, 1], [0, 2]), "outside this policy's horizon"),
        (([0, 1], [0, 1, 1]), "one per row"),
        ((0, 0.5), "whole number"),
        ((5, 0), "integers 0..4"),
        ((-1, 0), "integers 0..4"),
        ((1.5, 0), "integers 0..4"),
        (([[0, 1]], 0), "has shape"),
        ((0, 0, [0, 0, 0]), "no legal action"),
        ((0, 0, [1, 1]), "mask has shape"),
    ],
)
def test_bad_calls_raise(arguments, message, random_mdp):
    with pytest.raises(ValueError, match=message):
        dp.solve(random_mdp(horizon=2)).policy.act(*arguments)


def test_policies_import_nothing_heavy():
    code = "import sys, dynpg_torch.policies; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lightning", "numba", "gymnasium", "matplotlib"} & set(loaded)
