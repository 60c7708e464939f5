"""One policy of each kind, with random weights, and batches to try it on."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

from dynpg_torch.policies import Policy, Stack, TableStack, make_network, make_policy


@dataclass
class Case:
    policy: Policy
    space: object
    own: nn.Module | None = None

    def batch(self, n, seed=0):
        """Observations as `act` takes them and as an export does, and time steps."""
        self.space.seed(seed)
        obs = _batch(self.space, n)
        t = np.random.default_rng(seed).permutation(np.arange(n) % (self.policy.horizon or 9))
        if not isinstance(obs, dict):
            return obs, obs, t
        return obs, np.concatenate([part.reshape(n, -1) for part in obs.values()], 1), t


def _batch(space, n):
    if isinstance(space, Dict | Tuple):
        parts = space.items() if isinstance(space, Dict) else enumerate(space)
        return {key: _batch(part, n) for key, part in parts}
    return np.stack([space.sample() for _ in range(n)])


def _shaken(network):
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.5)
            if name.endswith(("std", "running_var")):
                tensor.abs_().add_(0.5)
    return network


def _case(space, actions, kind="mlp", steps=0, pushed=0, legal=None, double=False, **options):
    problem = SimpleNamespace(observation_space=space, action_space=actions)
    network = make_network(problem, kind, hidden=[6], **options)
    network = _shaken(network.double() if double else network)
    if pushed:
        stack = Stack([network], steps or None)
        for _ in range(pushed):
            stack.push(_shaken(network))
        network = stack
    policy = make_policy(problem, network).eval()
    if legal:
        policy.legal = torch.rand(*legal).argsort() > 0
    return Case(policy, space, None if isinstance(kind, str) else kind)


def _table_stack(greedy):
    problem = SimpleNamespace(observation_space=Discrete(7), action_space=Discrete(3))
    stack = TableStack(7, 3, 4 if greedy else 1, greedy=greedy, growing=not greedy)
    stack.push((torch.randint(3, (4, 7)) if greedy else torch.randn(4, 7, 3)).numpy())
    policy = make_policy(problem, stack)
    policy.legal = torch.rand(7, 3).argsort() > 0
    return Case(policy, problem.observation_space)


def _vision():
    layers = [nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3)]
    return nn.Sequential(*layers)


_BOUNDS = Box(
    np.array([[-2, 1], [-np.inf, -np.inf]]), np.array([[3, np.inf], [0, np.inf]]), dtype=np.float64
)
_MIXED = Dict(a=Box(-3, 3, (2,), np.float64), b=Discrete(3, start=-1), c=MultiBinary(2))
_BUILDERS = {
    "table": lambda: _case(Discrete(7), Discrete(3), "tabular"),
    "timed_table": lambda: _case(
        Discrete(7, start=-2), Discrete(3, start=2), "tabular", horizon=4, legal=(4, 7, 3)
    ),
    "greedy_tables": lambda: _table_stack(greedy=True),
    "growing_tables": lambda: _table_stack(greedy=False),
    "stacked_tables": lambda: _case(Discrete(7), Discrete(3), "tabular", pushed=3, legal=(7, 3)),
    "indexed_mlp": lambda: _case(Discrete(7), Discrete(3), activation="relu"),
    "unfinished_stack": lambda: _case(Box(-3, 3, (5,)), Discrete(4), steps=6, pushed=4, ranked=4),
    "timed_gaussian": lambda: _case(_MIXED, _BOUNDS, horizon=5, double=True, activation="silu"),
    "gaussian_stack": lambda: _case(
        Tuple([Discrete(4), MultiDiscrete([2, 3])]), Box(-1, 2, (2,)), steps=3, pushed=3
    ),
    "own_stack": lambda: _case(Box(0, 3, (1, 3, 3), np.uint8), Discrete(3), _vision(), pushed=3),
}


@pytest.fixture(scope="session")
def make_case():
    def make(kind):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return _BUILDERS[kind]()

    return make


@pytest.fixture(params=_BUILDERS)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def kinds():
    return list(_BUILDERS)
