"""Training on simulators, judged by exact models and closed forms."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import dynpg_torch as dp
from dynpg_torch.problems.catalogue import BermudanPut, LinearQuadratic, LostSales, MaxCall
from dynpg_torch.runtime.seeds import own_global_rng
from experiments.results import PlainMaxCall, put_value


def never(state):
    return torch.zeros(len(state), dtype=torch.bool)


class Offers(dp.Simulator):
    """Accept one of four rolls of a die, with actions 5 and 6. The best value is 89/18."""

    horizon, steps = 4, 0
    observation_space, action_space = Discrete(6, start=1), Discrete(2, start=5)

    def reset(self, n, generator):
        return torch.randint(1, 7, (n,), generator=generator)

    def step(self, state, action, t, generator):
        self.steps += len(state)
        return self.reset(len(state), generator), state * (action == 6), action == 6


class Aim(dp.Simulator):
    """One step that costs the squared distance to `scale * (1 + state)`."""

    horizon, observation_space = 1, Box(-1, 1, (1,), np.float64)

    def __init__(self, scale, low, high):
        self.scale, self.action_space = scale, Box(low, high, (1,), np.float64)

    def reset(self, n, generator):
        return 2 * torch.rand(n, 1, generator=generator, dtype=torch.float64) - 1

    def step(self, state, action, t, generator):
        assert self.action_space.low[0] <= action.min() <= action.max() <= self.action_space.high[0]
        return state, -(action - self.scale * (1 + state)).square()[:, 0], never(state)


class Bids(dp.Simulator):
    """Bid one of 40 amounts, up to what the state allows, and earn it."""

    horizon = 2
    observation_space, action_space = Box(0, 39, (1,), np.int64), Discrete(40)

    def reset(self, n, generator):
        return 13 * torch.randint(4, (n, 1), generator=generator)

    def action_mask(self, state, t):
        return torch.arange(40) <= state

    def step(self, state, action, t, generator):
        assert (action <= state[:, 0]).all()
        return state, action, never(state)


class Savings(dp.Simulator):
    """Consume a share of one's wealth for its square root; Q bends sharply near a share of 0."""

    horizon, observation_space, action_space = 6, Box(0, np.inf, (1,)), Box(0, 1, (1,))

    def reset(self, n, generator):
        return torch.full((n, 1), 1000.0)

    def step(self, state, action, t, generator):
        return 1.2 * state * (1 - action), (state * action).sqrt()[:, 0], never(state)


class Peaks(dp.Simulator):
    """A noisy reward with a peak of 1 at the first action tried, and one of 2 at a far action."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def __init__(self, horizon, discount):
        self.horizon, self.discount = horizon, discount

    def reset(self, n, generator):
        return 2.0 * torch.randint(2, (n, 1), generator=generator) - 1

    def step(self, state, action, t, generator):
        peaks = (-30 * action**2).exp() + 2 * (-30 * (action - 0.9 * state) ** 2).exp()
        noise = action * torch.randn(action.shape, generator=generator)
        return self.reset(len(state), generator), (peaks + noise)[:, 0], never(state)


def percent_over(problem, policy):
    result = dp.evaluate(problem.tabular(), problem.orders(policy))
    return -100 * result.gap / result.value


def test_max_call_nears_the_published_bound_at_a_cost_linear_in_the_horizon(fit):
    model = fit(dp.DynPG(MaxCall(2), batch_size=30_000, steps=40))
    result = dp.evaluate(model.problem, model.policy, episodes=300_000)
    assert 13.895 * 0.995 - 3 * result.stderr < result.value < 13.91 + 3 * result.stderr
    assert model.stage == 10 and model.env_steps < 4.1 * 30_000 * 10


def test_a_max_call_whose_noise_depends_on_the_actions_is_priced(fit):
    model = fit(dp.DynPG(PlainMaxCall(), batch_size=30_000, steps=40))
    result = dp.evaluate(model.problem, model.policy, episodes=200_000)
    assert 26.156 * 0.99 - 3 * result.stderr < result.value < 26.174 + 3 * result.stderr


def test_savings_near_the_closed_form(fit):
    model = fit(dp.DynPG(Savings(), batch_size=1024, steps=40))
    best = (1000 * sum(1.2**t for t in range(6))) ** 0.5
    assert dp.evaluate(model.problem, model.policy, episodes=2).value == pytest.approx(best, 0.005)


def test_tensorboard_gets_the_boundary_and_the_monitor_leaves_training_alone(fit):
    def make():
        return dp.DynPG(BermudanPut(dates_per_year=2), batch_size=256, steps=10)

    monitor = dp.GradientDominationMonitor(probe_stages=True)
    watched = fit(make(), logger=TensorBoardLogger(".", "", 0), callbacks=[monitor])
    assert "boundary" in EventAccumulator("version_0").Reload().Tags()["images"]
    assert 0.5 <= monitor.estimates[1].beta <= 1
    torch.testing.assert_close(watched.state_dict(), fit(make()).state_dict(), rtol=0, atol=0)


def test_a_put_is_priced(fit):
    put = BermudanPut(dates_per_year=10)
    model = fit(dp.DynPG(put, batch_size=30_000, steps=30))
    assert put_value(put, model.policy) == pytest.approx(put_value(put), abs=0.01)


@pytest.mark.parametrize("algorithm", [dp.DynPG, dp.DynAC])
@pytest.mark.parametrize("criterion", [{"horizon": 5}, {"discount": 0.7}])
def test_lost_sales_nears_the_optimum(fit, algorithm, criterion):
    problem = LostSales(1, demand=2, **criterion)
    model = fit(algorithm(problem, batch_size=16_384, steps=30))
    assert percent_over(problem, model.policy) < 1
    assert (model.stack is None) == (algorithm is dp.DynAC and problem.horizon is None)


def test_control_nears_the_riccati_cost(fit):
    problem = LinearQuadratic(horizon=4)
    result = dp.evaluate(problem, fit(dp.DynPG(problem, batch_size=2048, steps=40)).policy)
    assert -result.value == pytest.approx(problem.optimal_cost(), rel=0.01)


@pytest.mark.parametrize(
    ("scale", "low", "high"), [(500, -np.inf, np.inf), (30, 0, np.inf), (1, 0.5, 1.5), (1, -50, 50)]
)
def test_continuous_actions_find_their_scale_and_their_bounds(fit, scale, low, high):
    policy = fit(dp.DynPG(Aim(scale, low, high), batch_size=2048, steps=60)).policy
    state = torch.tensor([[-0.8], [0.0], [0.8]])
    wanted = (scale * (1 + state)).clamp(low, high).double()
    assert torch.allclose(policy.act(state, 0), wanted, atol=0.04 * scale)


@pytest.mark.parametrize("criterion", [(2, 1.0), (None, 0.1)])
def test_continuous_actions_leave_a_local_optimum(fit, criterion):
    policy = fit(dp.DynPG(Peaks(*criterion), batch_size=2048, steps=40)).policy
    state = torch.tensor([[-1.0], [1.0]])
    assert torch.allclose(policy.act(state, 0), 0.9 * state, atol=0.05)


class Corners(dp.Simulator):
    """Pays the share of the action's entries that are past 0.8 on the state's side."""

    horizon, observation_space = 1, Discrete(2)

    def __init__(self, shape):
        self.action_space = Box(-1, 1, shape)

    def reset(self, n, generator):
        return torch.randint(2, (n,), generator=generator)

    def step(self, state, action, t, generator):
        far = action.reshape(len(state), -1) * (2 * state[:, None] - 1) > 0.8
        return state, far.float().mean(1), never(state)


@pytest.mark.parametrize(
    ("shape", "precision"), [((), "64-true"), ((2,), "bf16-mixed"), ((1, 3), "32-true")]
)
def test_leaps_cross_a_flat_reward_in_any_shape_and_precision(fit, shape, precision):
    model = fit(dp.DynPG(Corners(shape), batch_size=1024, steps=40), precision=precision)
    assert dp.evaluate(model.problem, model.policy, episodes=100).value == 1
    assert model.policy(1, 0).sample().shape == shape


@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
def test_the_trainers_precision_leaves_the_simulator_alone(fit, precision):
    problem = LinearQuadratic(horizon=3)
    model = fit(dp.DynPG(problem, batch_size=1024, steps=40), precision=precision)
    value = dp.evaluate(problem, model.policy).value
    assert -value == pytest.approx(problem.optimal_cost(), rel=0.03)
    assert torch.get_default_dtype() == torch.float32


def test_leaps_resume_exactly(fit):
    def make():
        return dp.DynPG(Peaks(2, 1.0), batch_size=512, steps=20)

    fit(make(), max_steps=1).trainer.save_checkpoint("cut.ckpt", weights_only=False)
    resumed = fit(dp.DynPG.load_from_checkpoint("cut.ckpt", problem=Peaks(2, 1.0)))
    torch.testing.assert_close(resumed.state_dict(), fit(make()).state_dict(), rtol=0, atol=0)


def test_masks_hold_among_many_actions(fit):
    model = fit(dp.DynPG(Bids(), batch_size=2048, steps=60))
    state = torch.tensor([[0], [13], [26], [39]])
    bids = model.policy.act(state, 0, Bids().action_mask(state, 0))
    assert (state[:, 0] - bids).abs().max() <= 1


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (dp.DynPG, {"batch_size": 4096}),
        (dp.DynNPG, {"batch_size": 4096, "policy": "mlp", "steps": 30}),
        (dp.DynAC, {"batch_size": 4096}),
        (dp.DynPG, {"preset": "paper", "lr": 3.0, "steps": 40}),
        (dp.DynAC, {"preset": "paper", "lr": 3.0, "steps": 40}),
        (dp.DynNPG, {"preset": "paper", "steps": 10}),
        (dp.DynPG, {"optimizer": lambda p: dp.HeavyBall(p, 1.0, 0.5), "steps": 40}),
        (dp.DynPG, {"update": "mirror"}),
        (dp.SimPG, {"steps": 40}),
        (dp.SimPG, {"steps": 60, "policy": "mlp", "batch_size": 512}),
        (dp.SimPG, {"preset": "paper", "lr": 10.0, "steps": 80}),
    ],
)
def test_every_finite_method_learns_when_to_accept(fit, algorithm, settings):
    problem = Offers()
    model = fit(algorithm(problem, **settings))
    assert model.env_steps == problem.steps
    assert dp.evaluate(problem, model.policy, episodes=20_000).value > 89 / 18 - 0.1
    loss, parameters = model.stage_objective()
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss(), parameters))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (dp.PG, {"steps": 40}),
        (dp.NPG, {"steps": 12}),
        (dp.HPMD, {"steps": 8}),
        (dp.HPMD, {"steps": 8, "divergence": "euclidean"}),
        (dp.DynPG, {"steps": 20, "stages": 6}),
        (dp.DynPG, {"preset": "paper", "lr": 2.0, "steps": 40, "stages": 3}),
    ],
)
def test_every_discounted_method_learns_a_model_from_samples(fit, random_mdp, algorithm, settings):
    mdp = random_mdp(discount=0.5, masked=True)
    model = fit(algorithm(mdp, "mlp", "sampled", batch_size=512, **settings))
    assert dp.evaluate(mdp, model.policy).gap < 0.02


def test_a_users_modules_serve_as_policy_and_critic_and_are_left_alone(fit):
    with own_global_rng(0):
        actor = nn.Sequential(nn.Linear(1, 16), nn.Dropout(0.01), nn.Tanh(), nn.Linear(16, 2))
        critic = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0))
    put, before = BermudanPut(dates_per_year=4), actor[0].weight.clone()
    model = fit(dp.DynAC(put, actor, critic=critic.double(), batch_size=16_384, steps=80))
    assert put_value(put, model.policy) == pytest.approx(put_value(put), abs=0.02)
    assert torch.equal(actor[0].weight, before)


@pytest.mark.parametrize("algorithm", [dp.DynPG, dp.DynAC, dp.SimPG])
@pytest.mark.parametrize("budget", [100, 3000])
def test_the_budget_is_a_hard_cap(fit, algorithm, budget):
    problem = Offers()
    model = fit(algorithm(problem, max_env_steps=budget))
    assert model.done and model.env_steps == problem.steps <= budget
    assert budget == 100 or dp.evaluate(problem, model.policy, episodes=5000).value > 4.4


def test_dynacs_steps_grow_linearly_with_the_horizon(fit):
    short, long = (
        fit(dp.DynAC(BermudanPut(dates_per_year=h), batch_size=256, steps=1)) for h in (4, 40)
    )
    assert (
        long.gradient_steps == 10 * short.gradient_steps and long.env_steps < 13 * short.env_steps
    )


def test_a_nan_reward_late_in_an_episode_stops_training(fit):
    class Late(BermudanPut):
        def step(self, state, action, t, generator):
            after, reward, ended = super().step(state, action, t, generator)
            return after, reward * (torch.nan if t == 30 else 1), ended

    with pytest.raises(ValueError, match="reward of nan at t=30"):
        fit(dp.DynPG(Late()))


@pytest.mark.parametrize(
    ("algorithm", "problem", "settings"),
    [
        (dp.DynPG, MaxCall(2, dates=4), {}),
        (dp.DynAC, LinearQuadratic(horizon=2), {}),
        (dp.DynPG, LostSales(1, discount=0.5), {"stages": 5}),
        (dp.DynPG, LostSales(1, discount=0.5), {}),
        (dp.DynPG, MaxCall(2, dates=4), {"update": "gradient"}),
        (dp.SimPG, LinearQuadratic(horizon=3), {"steps": 14}),
    ],
)
def test_a_resumed_run_is_identical(fit, algorithm, problem, settings):
    def make():
        return algorithm(problem, **{"batch_size": 256, "steps": 4, **settings})

    rng = torch.get_rng_state()
    whole, part = fit(make()), fit(make(), max_steps=3)
    part.trainer.save_checkpoint("part.ckpt")
    resumed = fit(algorithm.load_from_checkpoint("part.ckpt", problem=problem))
    assert not part.done and torch.equal(rng, torch.get_rng_state())
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dp.DynPG(MaxCall(), critic="mlp"), "has no critic"),
        (lambda: dp.DynAC(MaxCall(), critic="tabular"), "Discrete observations"),
        (lambda: dp.DynAC(MaxCall(), critic=nn.Linear(3, 1)), "critic's network"),
        (lambda: dp.DynPG(MaxCall(), nn.Linear(5, 3)), r"\[n, 2\]"),
        (lambda: dp.DynPG(MaxCall(), max_env_steps=10), "max_env_steps"),
        (lambda: dp.DynPG(MaxCall(), hidden=[10**6] * 2), "memory"),
        (lambda: dp.HPMD(LinearQuadratic(horizon=None, discount=0.9)), "Discrete actions"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
