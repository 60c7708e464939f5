"""Lost-sales inventory with a lead time, as a simulator and as a tabular model."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from numpy import ndarray as Array
from scipy import sparse, special
from torch import Tensor

from dynpg_torch.policies import Policy
from dynpg_torch.problems.problem import check_criterion
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.memory import require_memory


def _poisson_cdf(mean: float) -> Array:
    return special.pdtr(np.arange(int(mean + 10 * mean**0.5 + 10)), mean)


class LostSales(Simulator):
    """Order, meet Poisson demand from stock, and pay for leftovers and for lost sales.

    The state [n, lead_time] is the stock on hand, then the orders on their way, oldest first.
    It starts empty. The defaults are those of Zipkin (2008).

    Args:
        lead_time: The periods between placing an order and selling from it.
        penalty: The cost of a lost sale.
        holding: The cost of a unit left over at the end of a period.
        demand: The mean demand a period.
        horizon: The number of periods, or None for no end.
        discount: 1 with a horizon and 0.99 without, unless given.
        max_order: The largest order; by default the 99.9% quantile of one period's demand.
        max_position: Orders are cut so that stock plus orders stay within this; by default the
            99.9% quantile of the demand of `lead_time + 1` periods.
    """

    def __init__(
        self,
        lead_time: int = 2,
        penalty: float = 4.0,
        holding: float = 1.0,
        demand: float = 5.0,
        horizon: int | None = None,
        discount: float | None = None,
        max_order: int | None = None,
        max_position: int | None = None,
    ) -> None:
        if lead_time < 1 or demand <= 0 or min(penalty, holding) < 0:
            raise ValueError("lead_time and demand must be above 0, and the costs at least 0.")
        if discount is None:
            discount = 0.99 if horizon is None else 1.0
        self.horizon, self.discount = check_criterion(horizon, discount)
        self.lead_time, self.penalty, self.holding = lead_time, penalty, holding
        self.demand, self._cdf = demand, torch.from_numpy(_poisson_cdf(demand))
        self.max_order = max_order or max(int((self._cdf < 0.999).sum()), 1)
        covering = int((_poisson_cdf(demand * (lead_time + 1)) < 0.999).sum())
        self.max_position = max_position or max(covering, 1)
        self.observation_space = Box(0, self.max_position, (lead_time,))
        self.action_space = Discrete(self.max_order + 1)

    def reset(self, n: int, generator: torch.Generator) -> Tensor:
        """Empty systems [n, lead_time]."""
        return torch.zeros(n, self.lead_time)

    def step(
        self, state: Tensor, action: Tensor, t: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Order `action` units and play one period. No episode ends early."""
        uniform = torch.rand(len(state), generator=generator, dtype=torch.float64)
        surplus = state[:, 0] - torch.searchsorted(self._cdf, uniform)
        left = surplus.relu()
        cost = self.holding * left + self.penalty * (left - surplus)
        return self._next(state, action, left), -cost, torch.zeros(len(state), dtype=torch.bool)

    def _next(self, state: Tensor, action: Tensor, left: Tensor) -> Tensor:
        order = torch.minimum(action, self.max_position - state.sum(1))
        after = torch.cat([state[:, 1:], order[:, None]], 1)
        after[:, 0] += left
        return after

    @cached_property
    def _grid(self) -> tuple[int, ...]:
        grid = (self.max_position + 1, *[self.max_order + 1] * (self.lead_time - 1))
        require_memory(
            4.0 * np.prod(grid, dtype=float) * grid[0] * (self.max_order + 1),
            "The tabular lost-sales model",
            "Shorten lead_time or use the simulator",
        )
        return grid

    @cached_property
    def states(self) -> Tensor:
        """Every state [S, lead_time], in the tabular model's order."""
        every = np.indices(self._grid).reshape(self.lead_time, -1).T
        return torch.tensor(every[every.sum(1) <= self.max_position], dtype=torch.float32)

    @cached_property
    def _model(self) -> tuple[sparse.csr_array, Array]:
        """Transitions [S * A, S] and mean costs [S]."""
        actions, cdf = self.max_order + 1, self._cdf.numpy()
        number = np.zeros(self._grid, np.int32)
        number[tuple(self.states.long().T.numpy())] = np.arange(len(self.states))
        # chance[x, k] is that of having k left of x in stock.
        stock = np.arange(self._grid[0])
        sold = stock[:, None] - stock
        at_most = np.concatenate([[0], cdf, np.ones(len(stock))])
        chance = np.where(sold >= 0, at_most[abs(sold) + 1] - at_most[abs(sold)], 0)
        chance[:, 0] = 1 - at_most[stock]
        mean_left = chance @ stock
        cost = self.holding * mean_left + self.penalty * (self.demand - stock + mean_left)

        state = self.states.repeat_interleave(actions, 0)
        action = torch.arange(actions).repeat(len(self.states))
        emptied = self._next(state, action, torch.zeros(len(state))).long().numpy()
        on_hand = state[:, 0].long().numpy()
        starts = np.concatenate([[0], (on_hand + 1).cumsum()])
        row = np.repeat(np.arange(len(state)), on_hand + 1)
        left = np.arange(len(row)) - starts[row]
        cell = np.ravel_multi_index(tuple(emptied.T), self._grid)[row] + left * number[0].size
        entries = (chance[on_hand[row], left], number.ravel()[cell], starts)
        return sparse.csr_array(entries, (len(state), len(self.states))), cost[on_hand[::actions]]

    def tabular(self) -> TabularMDP:
        """The same problem as a model, whose state i is `states[i]`."""
        transitions, costs = self._model
        return TabularMDP(transitions, -costs, self.horizon, self.discount, initial=0)

    def orders(self, policy: Policy) -> Array:
        """A simulator policy's orders in `states`, for the model: [S], or [H, S] with a horizon."""
        if self.horizon is None:
            return policy.act(self.states).numpy()
        return np.stack([policy.act(self.states, t).numpy() for t in range(self.horizon)])

    def average_cost(self, policy: Policy | None = None) -> float:
        """The exact long-run cost a period of a stationary policy, or else the least possible."""
        transitions, costs = self._model
        if policy is not None:
            first = np.arange(len(costs)) * (self.max_order + 1)
            transitions = transitions[first + policy.act(self.states).numpy()]
        values, cost = np.zeros(len(costs)), np.zeros(len(costs))
        # Relative value iteration, damped so that a periodic chain settles too.
        for sweep in range(10_000):
            ahead = (transitions @ values).reshape(len(costs), -1).min(1)
            before, cost = cost, costs + ahead - values
            values += 0.9 * (cost - cost[0])
            if sweep > self.lead_time and abs(cost - before).max() < 1e-8:
                break
        return float(cost[0])


def lost_sales_mdp(
    horizon: int | None = None, discount: float | None = None, **options: Any
) -> TabularMDP:
    """`LostSales`, with the same arguments, as a tabular model."""
    return LostSales(horizon=horizon, discount=discount, **options).tabular()
