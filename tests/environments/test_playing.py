"""GymnasiumProblem, playing episodes in it, and evaluating a policy on it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import Autoreset, TransformObservation, TransformReward
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp
from dynpg_torch.estimators.acting import following
from dynpg_torch.estimators.episodes import Environments
from dynpg_torch.policies import make_network, make_policy
from dynpg_torch.runtime.seeds import own_global_rng, seeded
from tests.environments.toy_envs import Aim, CashOut, Dice, Match, Toy, cash_out


def first_action(problem):
    return make_policy(problem, make_network(problem, "mlp"))


def random_policy(problem, activation="relu", horizon=None):
    with own_global_rng(0):
        network = make_network(problem, "mlp", (8, 8), activation, horizon)
        for tensor in network.state_dict().values():
            tensor.normal_()
    return make_policy(problem, network)


def play(problem, policy, length, *arguments, **options):
    return Environments(problem, length).play(following(policy), seeded(0), *arguments, **options)


class TruncatesItself(CashOut):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, self.t == 5, info


def test_the_time_limit_is_the_default_horizon():
    assert dp.GymnasiumProblem("CartPole-v1").horizon == 500
    assert dp.GymnasiumProblem("CartPole-v1", discount=0.9).horizon is None
    with pytest.raises(ValueError, match="horizon or a discount"):
        dp.GymnasiumProblem(Dice)


@pytest.mark.parametrize("make", [cash_out(0), lambda: TruncatesItself(0)])
@pytest.mark.parametrize(("horizon", "value"), [(None, 10), (5, 4.0951), (2, 1.9)])
def test_a_time_limit_ends_a_horizon_but_not_a_discounted_value(make, horizon, value):
    problem = dp.GymnasiumProblem(make, horizon, 0.9)
    assert dp.evaluate(problem, first_action(problem), episodes=2).value == pytest.approx(value)


def test_a_longer_horizon_replaces_the_time_limit():
    problem = dp.GymnasiumProblem(cash_out(0), horizon=8)
    assert dp.evaluate(problem, first_action(problem)).value == 8


@pytest.mark.parametrize("deterministic", [True, False])
def test_evaluation_agrees_with_the_model(deterministic):
    mdp = dp.TabularMDP.from_gymnasium("FrozenLake-v1", horizon=20)
    problem, policy = dp.GymnasiumProblem("FrozenLake-v1", horizon=20), dp.solve(mdp).policy
    found = dp.evaluate(problem, policy, deterministic, episodes=1000)
    assert (
        abs(found.value - dp.evaluate(mdp, policy, deterministic).value) < 3 * found.stderr < 0.05
    )
    assert found.gap is None


def test_evaluation_is_seeded_and_refuses_another_problems_policy():
    problem = dp.GymnasiumProblem(Match, horizon=3)
    values = [dp.evaluate(problem, first_action(problem), seed=seed).value for seed in (0, 0, 1)]
    assert values[0] == values[1] != values[2]
    with pytest.raises(ValueError, match="other spaces"):
        dp.evaluate(dp.GymnasiumProblem("CartPole-v1"), first_action(problem))


@pytest.mark.parametrize("wrap", [lambda env: env, Autoreset])
def test_each_row_is_the_true_successor_of_the_last(wrap):
    problem = dp.GymnasiumProblem(lambda: wrap(gym.make("CartPole-v1")))
    visits = play(problem, first_action(problem), 9, 3, 12)
    assert 0 < visits.terminal.sum() < visits.last.sum() == 12
    physics = gym.make("CartPole-v1").unwrapped
    for row in visits.moves:
        physics.reset()
        physics.state = visits.x[row].double().numpy()
        obs, reward, terminated, *_ = physics.step(int(visits.action[row]))
        np.testing.assert_allclose(visits.x[row + 1], obs, atol=1e-5)
        assert (visits.reward[row], visits.terminal[row + 1]) == (reward, terminated)


@given(st.integers(1, 8), st.integers(1, 60), st.integers(1, 7))
def test_a_budget_is_met_to_the_step(copies, budget, length):
    problem, Toy.steps = dp.GymnasiumProblem(Match, horizon=length), 0
    visits = play(problem, first_action(problem), length, copies, 100, budget=budget)
    assert Toy.steps == len(visits.moves) == budget
    assert (visits.cut[visits.last] == (visits.lengths < length)).all()


@given(st.floats(0, 1), st.integers(1, 20))
def test_returns_to_go_equal_a_plain_loop(discount, length):
    problem = dp.GymnasiumProblem(Dice, horizon=length)
    visits = play(problem, random_policy(problem), length, 2, 6)
    expected, total = [], 0.0
    for reward, last in zip(visits.reward.flip(0), visits.last.flip(0), strict=True):
        expected.insert(0, total := 0.0 if last else float(reward) + discount * total)
    np.testing.assert_allclose(visits.to_go(discount), expected, atol=1e-12)


@pytest.mark.parametrize(("activation", "horizon"), [("relu", None), ("tanh", 4), ("silu", 4)])
@pytest.mark.parametrize("make", [Aim, lambda: Aim(0, np.inf), lambda: Match("box"), Match])
def test_episodes_take_the_actions_of_policy_act(make, activation, horizon):
    seen = []

    class Recorded(gym.Wrapper):
        def step(self, action):
            seen.append((self.env.observe(), self.env.t, action))
            return self.env.step(action)

    problem = dp.GymnasiumProblem(lambda: Recorded(make()), horizon=4)
    policy = random_policy(problem, activation, horizon)
    play(problem, policy, 4, 3, 6)
    obs, t, actions = map(np.array, zip(*seen, strict=True))
    np.testing.assert_allclose(actions, policy.act(obs, t), rtol=1e-4, atol=1e-4)


def test_a_factory_may_hand_out_one_environment_and_gets_its_limit_back():
    env = cash_out(0)()
    problem = dp.GymnasiumProblem(lambda: env, horizon=7)
    assert dp.evaluate(problem, first_action(problem)).value == 7
    assert dp.GymnasiumProblem(lambda: env).horizon == 5


def altered(**attributes):
    env = Match()
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("NoSuchThing-v0", "cannot make"),
        (Match(), "function that makes"),
        (lambda: gym.make_vec("CartPole-v1", 2), "one gymnasium.Env"),
        (lambda: altered(observation_space=spaces.Text(3)), "observation space"),
        (lambda: altered(action_space=spaces.MultiDiscrete([2, 2])), "action space"),
        (lambda: altered(observe=lambda: 9), "does not fit"),
        (lambda: altered(info=lambda: {"action_mask": [0, 0, 0]}), "no legal action"),
        (lambda: altered(info=lambda: {"action_mask": [1, 1]}), "mask has shape"),
        (lambda: altered(reset=lambda seed: 0), "reset must return"),
        (lambda: altered(step=lambda action: (0, 0, False, {})), "step must return"),
        (lambda: TransformReward(Match(), lambda reward: np.nan), "finite"),
        (lambda: TransformObservation(Aim(), lambda x: x * np.nan, None), "NaN"),
    ],
)
def test_a_faulty_environment_is_explained(source, message):
    with pytest.raises(ValueError, match=message):
        problem = dp.GymnasiumProblem(source, horizon=3)
        dp.evaluate(problem, first_action(problem))


def test_an_observation_that_the_environment_reuses_is_copied():
    class InPlace(Aim):
        x = np.zeros(1, np.float32)

        def start(self):
            self.x += 1

    problem = dp.GymnasiumProblem(InPlace, horizon=3)
    assert torch.equal(play(problem, first_action(problem), 3, 1).x[:, 0], torch.arange(1.0, 5))
