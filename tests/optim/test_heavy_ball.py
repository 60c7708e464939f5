import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynpg_torch.optim import HeavyBall, PowerDecay

START = [1.5, -0.7]


def descend(x, optimizer, scheduler, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (x**4).sum().backward()
        optimizer.step()
        scheduler.step()
    return x.detach().numpy()


def make(optimizer_class, momentum, exponent):
    x = torch.tensor(START, dtype=torch.float64, requires_grad=True)
    optimizer = optimizer_class([x], lr=0.02, momentum=momentum)
    return x, optimizer, PowerDecay(optimizer, exponent)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0, 0.9), st.floats(0, 1))
def test_matches_the_recursion_under_a_decaying_step(momentum, exponent):
    x = previous = np.array(START)
    for n in range(1, 61):
        x, previous = x - 0.02 * n**-exponent * 4 * x**3 + momentum * (x - previous), x
    np.testing.assert_allclose(descend(*make(HeavyBall, momentum, exponent), 60), x, atol=1e-13)


@pytest.mark.parametrize(("exponent", "same"), [(0, True), (0.75, False)])
def test_equals_torch_momentum_only_for_a_constant_step(exponent, same):
    ours, torchs = (descend(*make(c, 0.5, exponent), 30) for c in (HeavyBall, torch.optim.SGD))
    assert np.allclose(ours, torchs) == same


def test_resumes_from_its_state_dict():
    x, optimizer, scheduler = make(HeavyBall, 0.5, 0.75)
    descend(x, optimizer, scheduler, 10)
    y, other_optimizer, other_scheduler = make(HeavyBall, 0.5, 0.75)
    y.data.copy_(x)
    other_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    other_scheduler.load_state_dict(scheduler.state_dict())
    resumed = descend(y, other_optimizer, other_scheduler, 10)
    np.testing.assert_array_equal(resumed, descend(x, optimizer, scheduler, 10))


def test_maximises_through_a_closure_and_skips_unused_parameters():
    x, unused = torch.zeros(1, requires_grad=True), torch.ones(1, requires_grad=True)

    def closure():
        value = (3 * x + 1).sum()
        value.backward()
        return value

    assert HeavyBall([x, unused], lr=0.5, maximize=True).step(closure).item() == 1
    assert (x.item(), unused.item()) == (1.5, 1)


@pytest.mark.parametrize("group", [{"lr": -1}, {"lr": float("nan")}, {"momentum": 1}])
def test_refuses_bad_settings_in_any_group(group):
    with pytest.raises(ValueError, match=next(iter(group))):
        HeavyBall([{"params": [torch.zeros(1, requires_grad=True)], **group}], lr=0.1)
