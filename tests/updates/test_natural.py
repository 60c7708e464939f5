from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.distributions import Normal, kl_divergence
from torch.nn.utils import parameters_to_vector

from dynpg_torch.policies import make_network, make_policy
from dynpg_torch.runtime.seeds import own_global_rng
from dynpg_torch.updates.batch import Batch
from dynpg_torch.updates.natural import natural_gradient, natural_step


def sampled(action_space):
    """A small random network, and a batch of its own actions."""
    spaces = SimpleNamespace(observation_space=Box(-9, 9, (2,)), action_space=action_space)
    with own_global_rng(0):
        policy = make_policy(spaces, make_network(spaces, "mlp", [3])).double()
        for parameter in policy.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        x, q = torch.randn(40, 2).double(), torch.randn(40).double()
        actions = policy.actions.sample(policy.outputs(x), None).detach()
    return policy, Batch(x, q, actions=actions)


def distribution(policy, outputs):
    if hasattr(policy.actions, "low"):
        mean, log_std = outputs.chunk(2, -1)
        return torch.distributions.Independent(Normal(mean, log_std.exp()), 1)
    return torch.distributions.Categorical(logits=outputs)


@pytest.mark.parametrize("space", [Discrete(3), Box(-1, 1, (2,))])
def test_it_solves_the_system_of_the_explicit_fisher_matrix(space):
    policy, batch = sampled(space)
    named = dict(policy.network.named_parameters())
    start = distribution(policy, policy.outputs(batch.x).detach())

    def mean_kl(flat):
        parts = flat.split([p.numel() for p in named.values()])
        weights = {k: part.view_as(p) for (k, p), part in zip(named.items(), parts, strict=True)}
        outputs = torch.func.functional_call(policy.network, weights, batch.x)
        return kl_divergence(start, distribution(policy, outputs)).mean()

    fisher = torch.autograd.functional.hessian(mean_kl, parameters_to_vector(named.values()))
    x, g = natural_gradient(policy, batch, damping=0.01, iterations=200)
    damped = fisher + 0.01 * (g @ fisher @ g) / (g @ g) * torch.eye(len(g))
    torch.testing.assert_close(x, torch.linalg.solve(damped, g), rtol=1e-3, atol=1e-4)


def test_on_a_table_it_is_the_advantage(random_mdp):
    mdp = random_mdp(masked=True, discount=0.5)
    policy, q = make_policy(mdp, make_network(mdp, "tabular")), torch.tensor(mdp.at(0).rewards)
    batch = Batch(torch.arange(5), q, weights=torch.tensor([0.1, 0.1, 0.2, 0.2, 0.4]))
    natural_step(policy, batch, lr=2.0, damping=1e-9, iterations=50)
    torch.testing.assert_close(policy(batch.x).probs, (2 * q).softmax(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("space", [Discrete(3), Box(-1, 1, (2,))])
def test_the_trust_region_holds(space):
    policy, batch = sampled(space)
    before = distribution(policy, policy.outputs(batch.x).detach())
    natural_step(policy, batch, max_kl=0.01)
    moved = kl_divergence(before, distribution(policy, policy.outputs(batch.x))).mean()
    assert 0.002 < moved <= 0.015


def test_a_zero_gradient_moves_nothing():
    policy, batch = sampled(Discrete(3))
    before = parameters_to_vector(policy.parameters())
    assert natural_step(policy, Batch(batch.x, 0 * batch.q, actions=batch.actions), 1.0) == 0
    assert parameters_to_vector(policy.parameters()).equal(before)
