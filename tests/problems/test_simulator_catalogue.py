import numpy as np
import pytest
import torch

import dynpg_torch as dp
from dynpg_torch.policies import make_network, make_policy
from dynpg_torch.problems.catalogue import BermudanPut, LinearQuadratic, LostSales, MaxCall
from experiments.results import put_value


def linear_policy(problem, weight, bias):
    layer = torch.nn.Linear(len(weight[0]), len(weight))
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return make_policy(problem, make_network(problem, layer))


@pytest.mark.parametrize(
    ("spot", "volatility", "years", "value"),
    [(36, 0.2, 1, 4.4778), (40, 0.4, 1, 5.3120), (44, 0.2, 2, 1.6898)],
)
def test_quadrature_gives_the_puts_known_values(spot, volatility, years, value):
    assert put_value(BermudanPut(spot, volatility, years)) == pytest.approx(value, abs=2e-4)


def test_the_simulated_put_matches_quadrature():
    put = BermudanPut(dates_per_year=10)
    below_34 = linear_policy(put, [[0.0], [-1.0]], [0.0, 34.0])
    result = dp.evaluate(put, below_34)
    assert result.value == pytest.approx(put_value(put, below_34), abs=4 * result.stderr)


def test_max_call_prices_grow_at_the_rate_less_the_dividend():
    call, generator = MaxCall(3, asymmetric=True), torch.Generator().manual_seed(0)
    prices, _, _ = call.step(call.reset(200_000, generator), torch.zeros(200_000), 0, generator)
    assert prices.mean(0).numpy() == pytest.approx(100 * np.exp(-0.05 / 3), rel=2e-3)
    assert prices.log().std(0).numpy() * 3**0.5 == pytest.approx([0.08, 0.24, 0.4], rel=1e-2)


@pytest.mark.parametrize(
    ("lead_time", "penalty", "cost"), [(1, 4, 4.04), (2, 9, 6.09), (2, 39, 9.11), (3, 19, 8.36)]
)
def test_lost_sales_has_the_published_optimal_costs(lead_time, penalty, cost):
    assert LostSales(lead_time, penalty).average_cost() == pytest.approx(cost, abs=0.006)


def test_the_lost_sales_simulator_and_model_agree():
    problem = LostSales(2, 9, horizon=12)
    # Logits 2a(14 - position) - a^2 peak at the order that restores a position of 14.
    orders = range(problem.max_order + 1)
    base_stock = linear_policy(
        problem, [[-2.0 * a] * 2 for a in orders], [28.0 * a - a * a for a in orders]
    )
    sampled = dp.evaluate(problem, base_stock, episodes=30_000)
    exact = dp.evaluate(dp.catalogue.lost_sales_mdp(12, penalty=9), problem.orders(base_stock))
    assert sampled.value == pytest.approx(exact.value, abs=4 * sampled.stderr)


def test_riccati_matches_a_scalar_problem_solved_by_hand():
    problem = LinearQuadratic(1, 1, horizon=2, effort=0.5)
    a, b = problem.a.item(), problem.b.item()
    assert problem.optimal_cost() == pytest.approx(1 + a * a * 0.5 / (0.5 + b * b) + 0.1**2)
    long, endless = (LinearQuadratic(horizon=h, discount=0.8) for h in (200, None))
    assert long.optimal_cost() == pytest.approx(endless.optimal_cost())


@pytest.mark.parametrize(
    "make",
    [
        lambda: MaxCall(0),
        lambda: BermudanPut(maturity=0),
        lambda: LostSales(0),
        lambda: LostSales(12).tabular(),
        lambda: LinearQuadratic(effort=0),
    ],
)
def test_bad_parameters_are_refused(make):
    with pytest.raises(ValueError):
        make()
