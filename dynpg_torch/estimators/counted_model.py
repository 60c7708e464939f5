"""The model that counts imply: a cautious one to act on, and a hopeful one to explore with."""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.estimators.counts import Counts
from dynpg_torch.exact import policy_values, solve
from dynpg_torch.exact.bellman import back_up
from dynpg_torch.problems.models import Outcomes
from dynpg_torch.problems.tabular import TabularMDP

# Breaks ties towards the earlier reward: waiting is safe only as far as the counts are right.
_HASTE = 1 - 1e-9


class CountedModel:
    """Exact stages on the empirical model. Tables are [T, S, A], with T = 1 if discounted.

    Args:
        counts: The transitions seen.
        horizon: The problem's.
        discount: The problem's.

    Attributes:
        tried: How often each move was made: [1, S, A], or [H, S, A] if moves vary with time.
        q: Q, where a move never tried is as bad as anything seen could be; -inf if illegal.
        values: The best of `q` at time 0 [S].
        value: Their mean over the starting states.
        span: The spread of the rewards seen, or 1.
    """

    def __init__(self, counts: Counts, horizon: int | None, discount: float) -> None:
        self.counts, self.horizon, self.discount = counts, horizon, discount * _HASTE
        varies = horizon is not None and counts.vary_with_time()
        self.outcomes = [counts.outcomes(t) for t in (range(horizon or 0) if varies else [None])]
        self.legal = counts.legal | ~counts.legal.any(1, keepdims=True)
        tried = [np.bincount(moves, sums[0], self.legal.size) for moves, _, sums in self.outcomes]
        self.tried = np.reshape(tried, (-1, *self.legal.shape))
        rewards = counts.sums[1] / counts.sums[0]
        self.span = float(rewards.max(initial=0) - rewards.min(initial=0)) or 1.0
        steps = min(horizon or np.inf, 1 / (1 - self.discount))
        self.floor = float(rewards.min(initial=0)) * steps - 1e-6 * self.span
        self.models = [
            self._model(step, np.where(tried > 0, 0.0, 1.0), self.floor, 0.0)
            for step, tried in zip(self.outcomes, self.tried, strict=True)
        ]
        self.q = self._solve(self.models)
        self.values = self.q[0].max(1)
        self.initial = counts.starts / counts.starts.sum()
        self.value = float(self.initial @ self.values)

    def _model(
        self, step: tuple[Array, Array, Array], unseen: Array, prize: float, bonus: Array | float
    ) -> TabularMDP:
        """Gives each move `unseen` [S, A] made-up visits that pay `prize` and end the episode."""
        (moves, successors, (count, total, _)), (states, actions) = step, self.legal.shape
        made_up = np.flatnonzero(unseen * self.legal)
        moves = np.append(moves, made_up)
        successors = np.append(successors, np.full(len(made_up), states))
        weights = np.append(count, unseen.flat[made_up])
        outcomes = Outcomes(
            *np.divmod(moves, actions),
            successors % states,
            weights / np.bincount(moves, weights)[moves],
            np.append(total / count + bonus, np.full(len(made_up), prize)),
            successors == states,
        )
        names = {"state_names": range(states), "action_names": range(actions)}
        return TabularMDP(outcomes, None, self.horizon, self.discount, **names)  # type: ignore[arg-type]

    def _solve(self, models: list[TabularMDP]) -> Array:
        if self.horizon is None:
            return solve(models[0], 1e-7 * self.span).q_values[None]
        q, values = np.empty((self.horizon, *self.legal.shape)), np.zeros(len(self.legal))
        for t in reversed(range(self.horizon)):
            values = back_up(models[t % len(models)], values, out=q[t])[1]
        return q

    def hopeful(self) -> tuple[Array, float]:
        """Optimistic Q, and the prize that each move is credited with having won once.

        Each move also earns the standard error of its value, which steers visits to where they
        sharpen the choice of action.
        """
        prize = max(float(self.values.max()), 0.0) + self.span
        # A state where nothing was tried holds the floor, which is a convention and not noise.
        after = np.append(np.where(self.tried.any((0, 2)), self.values, self.value), 0)
        models = []
        for (moves, successors, sums), tried in zip(self.outcomes, self.tried, strict=True):
            (count, total, squares), future = sums, self.discount * after[successors]
            visits = tried.flat[moves]
            mean = np.bincount(moves, total + count * future)[moves] / visits
            second = np.bincount(moves, squares + future * (2 * total + count * future))[moves]
            error = np.sqrt(np.maximum(second / visits - mean**2, 0) / visits)
            models.append(self._model((moves, successors, sums), np.ones_like(tried), prize, error))
        return self._solve(models), prize

    def value_of(self, actions: Array) -> float:
        """The model's value of taking `actions` [T, S], or the best action where one is illegal."""
        states = np.arange(len(self.legal))
        actions = np.where(self.legal[states, actions], actions, self.q.argmax(2))
        if self.horizon is None:
            return float(self.initial @ policy_values(self.models[0], actions[0]))
        values = np.zeros(len(states))
        for t in reversed(range(self.horizon)):
            values = back_up(self.models[t % len(self.models)], values)[0][states, actions[t]]
        return float(self.initial @ values)
