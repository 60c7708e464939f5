"""Linear-quadratic control, whose optimum the Riccati equation gives."""

import numpy as np
import scipy.linalg
import torch
from gymnasium.spaces import Box
from torch import Tensor

from dynpg_torch.problems.problem import check_criterion
from dynpg_torch.problems.simulator import Simulator


class LinearQuadratic(Simulator):
    """x' = A x + B u + noise, at a cost of |x|^2 + effort |u|^2 a step, from a standard normal x.

    A and B are drawn at random.

    Args:
        states: The length of x.
        actions: The length of u.
        horizon: The number of steps, or None with a discount below 1.
        discount: The weight of the next step's cost.
        growth: A's spectral radius. Above 1, the system is unstable if left alone.
        noise: The standard deviation of the Gaussian noise on each entry of x.
        effort: The weight of the action's cost.
        seed: Picks A and B.
    """

    def __init__(
        self,
        states: int = 4,
        actions: int = 2,
        horizon: int | None = 20,
        discount: float = 1.0,
        growth: float = 1.05,
        noise: float = 0.1,
        effort: float = 0.1,
        seed: int = 0,
    ) -> None:
        if min(states, actions) < 1 or min(growth, noise) < 0 or effort <= 0:
            raise ValueError(
                "states, actions and effort must be above 0, and growth and noise at least 0."
            )
        self.horizon, self.discount = check_criterion(horizon, discount)
        self.noise, self.effort = noise, effort
        self.observation_space = Box(-np.inf, np.inf, (states,))
        self.action_space = Box(-np.inf, np.inf, (actions,))
        random = np.random.default_rng(seed)
        a, b = random.normal(size=(states, states)), random.normal(size=(states, actions))
        self.a = torch.tensor(a * growth / abs(np.linalg.eigvals(a)).max(), dtype=torch.float32)
        self.b = torch.tensor(b / np.sqrt(states), dtype=torch.float32)

    def reset(self, n: int, generator: torch.Generator) -> Tensor:
        """Standard normal states [n, states]."""
        return torch.randn(n, len(self.a), generator=generator)

    def step(
        self, state: Tensor, action: Tensor, t: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Pay the cost and move. No episode ends early."""
        cost = state.square().sum(1) + self.effort * action.square().sum(1)
        noise = self.noise * torch.randn(state.shape, generator=generator)
        after = state @ self.a.T + action @ self.b.T + noise
        return after, -cost, torch.zeros(len(state), dtype=torch.bool)

    def optimal_cost(self) -> float:
        """The least expected cost of an episode, from the Riccati equation."""
        a, b = (np.sqrt(self.discount) * m.double().numpy() for m in (self.a, self.b))
        q, r = np.eye(len(a)), self.effort * np.eye(b.shape[1])
        if self.horizon is None:
            trace = np.trace(scipy.linalg.solve_discrete_are(a, b, q, r))
            return float(trace * (1 + self.noise**2 * self.discount / (1 - self.discount)))
        p, from_noise = np.zeros_like(q), 0.0
        for _ in range(self.horizon):
            from_noise = self.discount * (from_noise + self.noise**2 * np.trace(p))
            p = q + a.T @ p @ (a - b @ np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a))
        return float(np.trace(p) + from_noise)
