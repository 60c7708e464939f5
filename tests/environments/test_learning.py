"""Every algorithm in environments whose best policies are known."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import dynpg_torch as dp
from dynpg_torch.algorithms.learners.actor_critic import ActorCritic
from dynpg_torch.cli import main
from tests.environments.toy_envs import CODES, Aim, Dice, Match, Toy, cash_out

FINITE, DISCOUNTED = ("DynAC", "DynPG", "DynNPG", "SimPG"), ("DynAC", "DynPG", "PG", "NPG")
POLICIES = ("tabular", "mlp")


@pytest.fixture
def train(fit):
    def run(name, make, steps, horizon=None, discount=1.0, **options):
        problem = dp.GymnasiumProblem(make, horizon, discount)
        return fit(getattr(dp, name)(problem, max_env_steps=steps, **options))

    return run


def value(model, episodes=100):
    return dp.evaluate(model.problem, model.policy, episodes=episodes).value


@pytest.mark.parametrize("code", CODES)
def test_each_observation_space_with_actions_from_two(train, code):
    model = train("DynAC", lambda: Match(code), 1000, horizon=2)
    assert [model.policy.act(CODES[code][1](cue), 0) for cue in range(3)] == [2, 3, 4]


@pytest.mark.parametrize(("policy", "mask"), [("tabular", "info"), ("mlp", "method")])
@pytest.mark.parametrize("name", ["DynAC", "DynPG", "SimPG"])
def test_masks_are_obeyed(train, name, policy, mask):
    model = train(name, lambda: Match(mask=mask), 2000, horizon=2, policy=policy)
    assert value(model) == 1


@pytest.mark.parametrize(("policy", "steps"), [("tabular", 30_000), ("mlp", 12_000)])
@pytest.mark.parametrize("name", ["DynAC", "DynPG", "SimPG"])
def test_a_policy_that_must_depend_on_time(train, name, policy, steps):
    model, exact = train(name, Dice, steps, horizon=3, policy=policy), 0.0
    for t in (2, 1, 0):
        faces = np.arange(1, 7)
        exact = np.where(model.policy.act(faces, t), faces, exact).mean()
    # The optimum is 4.6667, and no policy that ignores time earns more than 4.375.
    assert exact > 4.6


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", DISCOUNTED)
@pytest.mark.parametrize(("prize", "best"), [(8.0, 10), (13.0, 13)])
def test_a_discounted_run_looks_past_the_time_limit_but_not_termination(
    train, name, policy, prize, best
):
    model = train(name, cash_out(prize, policy == "mlp"), 3000, discount=0.9)
    assert value(model, 4) == pytest.approx(best)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", FINITE[:2])
def test_a_horizon_ends_the_value(train, name, policy):
    model = train(name, cash_out(8.0, policy == "mlp"), 8000, horizon=5, discount=0.9)
    assert value(model, 4) == pytest.approx(1 + 0.9 + 0.81 + 0.729 + 0.6561 * 8)


@pytest.mark.parametrize(
    ("name", "low", "high", "steps"),
    [
        ("DynAC", -1, 4, 2000),
        ("DynAC", -np.inf, np.inf, 2000),
        ("DynAC", -1, np.inf, 2000),
        ("DynNPG", -1, 4, 2000),
    ],
)
def test_box_actions(train, name, low, high, steps):
    # The best action that ignores the observation costs 4/3.
    assert value(train(name, lambda: Aim(low, high), steps, horizon=2)) > -0.1


@pytest.mark.parametrize(("name", "criterion"), [("SimPG", (1, 1.0)), ("NPG", (None, 0.01))])
def test_box_actions_from_whole_episodes(train, name, criterion):
    # Sampled actions are squashed, so the mean lags until the spread has shrunk. A blind policy
    # costs 2/3.
    assert value(train(name, Aim, 10_000, *criterion)) > -0.2


@pytest.mark.parametrize("name", ["DynPG", "SimPG"])
def test_a_long_horizon_by_rolling_in(train, name):
    assert value(train(name, "CartPole-v1", 20_000, horizon=60), 20) > 55


@pytest.mark.parametrize("name", DISCOUNTED)
def test_your_own_network(train, name):
    network = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
    for i, parameter in enumerate(network.parameters()):
        nn.init.normal_(parameter, std=0.3, generator=torch.Generator().manual_seed(i))
    model = train(name, lambda: gym.wrappers.TimeLimit(Match(), 4), 4000, None, 0.5, policy=network)
    assert model.policy.act(np.arange(-1, 2)).tolist() == [2, 3, 4]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", ["DynAC", "DynPG", "SimPG"])
@pytest.mark.parametrize("cap", [1, 7, 613])
def test_the_cap_counts_every_step(train, name, policy, cap):
    Toy.steps = 0
    model = train(name, Match, cap, horizon=4, policy=policy, target_return=9)
    assert Toy.steps == model.env_steps == cap
    assert model.policy.act(0, 0) in (2, 3, 4)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", ["DynAC", "DynPG"])
def test_a_target_return_ends_the_run(train, name, policy):
    model = train(name, Match, 50_000, horizon=3, policy=policy, target_return=2.9)
    assert model.env_steps < 3000 and value(model) == 3


@pytest.mark.parametrize("name", ["DynAC", "DynPG", "SimPG"])
def test_a_run_with_no_budget_stops_by_itself(train, name):
    model = train(name, Match, None, horizon=3)
    assert model.done and model.env_steps < 70_000 and value(model) == 3


def test_the_best_policy_outlives_a_collapse(train, monkeypatch):
    improve = ActorCritic.improve

    def collapsing(pair, visits, rewards, *rest):
        improve(pair, visits, rewards * (1 if len(visits) < 1000 else -1), *rest)

    monkeypatch.setattr(ActorCritic, "improve", collapsing)
    model = train("DynAC", lambda: Match("box"), 2500, horizon=3)
    assert [row["latest_return"] for row in model.history if "latest_return" in row][-1] < 1
    assert value(model) == 3


def test_refusals_name_the_way_out():
    problem = dp.GymnasiumProblem("FrozenLake-v1", discount=0.9)
    for make, message in [
        (lambda: dp.HPMD(problem), "use DynAC"),
        (lambda: dp.DynPG(problem, preset="paper"), "Leave it out"),
        (lambda: dp.DynPG(problem, gradient="exact"), "sampled"),
        (lambda: dp.DynPG(problem, lr=0.1), "leave out lr"),
        (lambda: dp.DynAC(problem, tau=0.1), "does not use tau"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_taxi_without_its_model(train):
    model = train("DynAC", "Taxi-v4", 40_000)
    assert dp.evaluate(dp.TabularMDP.from_gymnasium("Taxi-v4"), model.policy).value > 7.8


@pytest.mark.parametrize(
    ("name", "steps", "target"), [("Acrobot-v1", 8000, -120), ("Pendulum-v1", 12_000, -250)]
)
def test_classic_control(train, name, steps, target):
    assert value(train("DynAC", name, steps), 20) > target


def test_the_command_line_needs_no_option(capsys):
    assert main(["fit", "CartPole-v1"]) == 0
    assert "Training DynAC on CartPole-v1" in capsys.readouterr().out
    policy = dp.load_policy("runs/CartPole-v1-DynAC/policy.safetensors")
    assert dp.evaluate(dp.GymnasiumProblem("CartPole-v1"), policy, episodes=20).value >= 475
