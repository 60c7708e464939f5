"""A finite MDP with a known model."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from numpy import ndarray as Array
from torch import Tensor

from dynpg_torch.kernels.sparse import draw_entries
from dynpg_torch.problems.archives import read_npz, write_npz
from dynpg_torch.problems.assembly import SUM_TOLERANCE, Names
from dynpg_torch.problems.dynamics import Dynamics, checksum
from dynpg_torch.problems.layouts import per_move, plain
from dynpg_torch.problems.listing import Table, split_by_time
from dynpg_torch.problems.models import Model, Outcomes, model_from_arrays, model_from_outcomes
from dynpg_torch.problems.problem import check_criterion
from dynpg_torch.problems.quantecon import from_pairs
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.toy_text import read_environment


class TabularMDP(Simulator):
    """A finite MDP, dense or sparse. It copies its inputs, and is also a simulator.

    To vary `transitions`, `rewards` or `action_mask` with time, give it a first axis of length
    `horizon`, or pass a function of `t`.

    Args:
        transitions: An array (S, A, S) or (A, S, S), a list of A sparse matrices (S, S), one
            sparse matrix (S*A, S), or `Outcomes`.
        rewards: (S,), (S, A), or per transition in the shape of `transitions`. A reward of -inf
            makes its action illegal. None if `transitions` is `Outcomes`.
        horizon: The number of decisions in an episode.
        discount: The weight of the next step's reward.
        initial: The first state, or its distribution (S,). Uniform by default.
        action_mask: Legal actions, (S, A).
        layout: "SAS" or "ASS", the order of the axes. Needed only when S = A.
        terminal_rewards: (S,), paid in the state reached at the horizon.
        reward_noise: The standard deviation of Gaussian noise on simulated rewards: a number,
            (S,) or (S, A).
        terminated: What ends an episode: entering a state (S,), a move (S, A), or a transition.
        state_names: Labels for errors and CSV files. A `range` also renumbers the states.
        action_names: The same for actions.

    Attributes:
        states: S.
        actions: A.
        dynamics: The model: one `Dynamics`, or one per time step.
    """

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        horizon: int | None = None,
        discount: float = 1.0,
        initial: Any = None,
        action_mask: Any = None,
        layout: str | None = None,
        *,
        terminal_rewards: Any = None,
        reward_noise: Any = None,
        terminated: Any = None,
        state_names: Sequence[Any] | None = None,
        action_names: Sequence[Any] | None = None,
    ) -> None:
        self.horizon, self.discount = check_criterion(horizon, discount)
        labels = (state_names, action_names)
        model: Model
        if isinstance(transitions, Outcomes):
            if rewards is not None or terminated is not None:
                raise ValueError("Outcomes carry their own rewards and endings: pass None.")
            model = model_from_outcomes(transitions, action_mask, labels)
        else:
            model = model_from_arrays(
                transitions, rewards, action_mask, terminated, self.horizon, layout, labels
            )
        self.dynamics, names = model
        self.state_names, self.action_names = names.states, names.actions
        self.states, self.actions = len(names.states), len(names.actions)
        self.observation_space, self.action_space = _space(names.states), _space(names.actions)
        self.initial = self.distribution(initial, "initial")
        self.terminal_rewards = self._terminal_rewards(terminal_rewards, names)
        self.reward_noise = None if reward_noise is None else self._noise(reward_noise)

    @classmethod
    def from_gymnasium(
        cls, env_or_id: Any, horizon: int | None = None, discount: float = 1.0, **options: Any
    ) -> "TabularMDP":
        """The model of a Gymnasium environment that has a transition table `P`.

        Given neither a horizon nor a discount, the horizon is the environment's time limit.
        `options` go to `gymnasium.make`.
        """
        outcomes, limit, details = read_environment(env_or_id, options)
        if horizon is None and discount == 1:
            if limit is None:
                raise ValueError(
                    "This environment has no time limit: give a horizon or a discount."
                )
            horizon = limit
        return cls(outcomes, None, horizon, discount, **details)

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        horizon: int | None = None,
        discount: float = 1.0,
        **options: Any,
    ) -> "TabularMDP":
        """Read a table with the columns state, action, next_state, probability and reward.

        States and actions are numbers or names, and rows come in any order. A move with no row
        is illegal. A `time` column sets the horizon.

        Args:
            path: The file.
            horizon: As in the constructor.
            discount: As in the constructor.
            **options: `rewards` (a second file), `columns`, `decimal`, `encoding`, `model`,
                `normalize`, `terminal_states`, and the constructor's, such as `initial`.
        """
        from dynpg_torch.problems.csv_tables import read_csv  # pandas is slow to import

        table, details = read_csv(path, **options)
        return cls._from_table(table, horizon=horizon, discount=discount, **details)

    @classmethod
    def from_npz(
        cls,
        path: str | os.PathLike[str],
        horizon: int | None = None,
        discount: float | None = None,
        **options: Any,
    ) -> "TabularMDP":
        """Read a file from `to_npz`, or from `np.savez` with the constructor's argument names.

        `horizon`, `discount` and `options` replace what the file says.
        """
        table, details = read_npz(path, {"horizon": horizon, "discount": discount, **options})
        return cls(**details) if table is None else cls._from_table(table, **details)

    @classmethod
    def from_quantecon(
        cls,
        R: Any,
        Q: Any = None,
        beta: float = 1.0,
        s_indices: Any = None,
        a_indices: Any = None,
        **options: Any,
    ) -> "TabularMDP":
        """Take a QuantEcon `DiscreteDP`, or its arguments in either of its two forms.

        `options`, such as `horizon`, go to the constructor.
        """
        if Q is None:
            if not hasattr(R, "Q"):
                raise ValueError("Give a DiscreteDP, or its arguments R, Q and beta.")
            return cls.from_quantecon(R.R, R.Q, R.beta, R.s_indices, R.a_indices, **options)
        if s_indices is not None or a_indices is not None:
            Q, R = from_pairs(Q, R, s_indices, a_indices)
        return cls(Q, R, **{"discount": beta, "layout": "SAS", **options})

    @classmethod
    def _from_table(cls, table: Table, horizon: int | None = None, **options: Any) -> "TabularMDP":
        (first, *later), horizon = split_by_time(table, horizon)
        mdp = cls(first, options.pop("rewards", None), horizon, **options)
        labels = (mdp.state_names, mdp.action_names)
        for step in later:
            mdp.dynamics += model_from_outcomes(step, options.get("action_mask"), labels)[0]
        return mdp

    def to_npz(self, path: str | os.PathLike[str]) -> None:
        """Write the whole problem for `from_npz`. A failed write leaves the previous file whole."""
        write_npz(self, path)

    def __repr__(self) -> str:
        return (
            f"TabularMDP({self.states} states, {self.actions} actions, horizon={self.horizon}, "
            f"discount={self.discount})"
        )

    def at(self, t: int) -> Dynamics:
        """The model at time `t`."""
        return self.dynamics[t if len(self.dynamics) > 1 else 0]

    @cached_property
    def legal(self) -> Array | None:
        """Legal actions: bool [S, A], [H, S, A] if they vary with time, None if all are legal."""
        masks = [step.rewards > -np.inf for step in self.dynamics]
        if any(not np.array_equal(mask, masks[0]) for mask in masks[1:]):
            return np.stack(masks)
        return None if masks[0].all() else masks[0]

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """The least and the greatest mean reward of a legal action."""
        tables = [step.rewards for step in self.dynamics]
        low = min(r.min(where=r > -np.inf, initial=np.inf) for r in tables)
        return float(low), float(max(r.max() for r in tables))

    def start_value(self, values: Array) -> float:
        """The mean of `values` [S] over the initial distribution."""
        # After a BLAS product its threads would spin, and take a core from the next backup.
        return float(np.einsum("s,s->", self.initial, values))

    def distribution(self, given: Any, name: str) -> Array:
        """Check a distribution [S] over states. One state stands for itself, None for uniform."""
        if given is None:
            return np.full(self.states, 1 / self.states)
        if isinstance(given, str) or np.ndim(given) == 0:
            given = given.item() if hasattr(given, "item") else given
            if given not in self.state_names:
                raise ValueError(f"{name} is {given!r}, which is not one of the model's states.")
            return np.eye(1, self.states, self.state_names.index(given))[0]
        weights = self._per_state(given, name)
        if not (weights.min() >= 0 and abs(weights.sum() - 1) <= SUM_TOLERANCE):
            raise ValueError(f"{name} must hold probabilities that sum to 1, not {weights.sum()}.")
        return weights / weights.sum()

    def _per_state(self, given: Any, name: str) -> Array:
        array = np.array(plain(given, name), np.float64)
        if array.shape != (self.states,):
            raise ValueError(f"{name} has shape {array.shape}; give ({self.states},).")
        return array

    def _terminal_rewards(self, given: Any, names: Names) -> Array:
        if given is None:
            return np.zeros(self.states)
        if self.horizon is None:
            raise ValueError("terminal_rewards are paid at the horizon: give a horizon.")
        rewards = self._per_state(given, "terminal_rewards")
        if (bad := np.flatnonzero(~np.isfinite(rewards))).size:
            raise ValueError(f"The terminal reward of {names.state(bad[0])} must be finite.")
        return rewards

    def _noise(self, given: Any) -> Array:
        noise = per_move(plain(given, "reward_noise"), self.states, self.actions)
        if noise is None or not (noise.min() >= 0 and noise.max() < np.inf):
            raise ValueError("reward_noise must be at least 0: a number, (S,) or (S, A).")
        return np.array(noise, np.float64, order="C")

    def signature(self) -> dict[str, Any]:
        """Plain values that tell this problem from others, for checking a checkpoint."""
        total = checksum(self.initial, self.terminal_rewards, self.reward_noise)
        for step in self.dynamics:
            total = checksum(np.array(step.transitions.checksum), step.rewards, start=total)
        return {**super().signature(), "model checksum": total}

    def reset(self, n: int, generator: torch.Generator) -> Tensor:
        """States [n] drawn from `initial`."""
        cumulative = self.initial.cumsum()
        drawn = cumulative.searchsorted(_uniform(n, generator) * cumulative[-1], side="right")
        return torch.from_numpy(drawn) + int(self.observation_space.start)

    def step(
        self, state: Tensor, action: Tensor, t: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draw next states [n], float64 rewards [n] and terminated flags [n]."""
        model, first = self.at(t), int(self.observation_space.start)
        listed = model.transitions.listed
        moves = (
            np.asarray(state.cpu(), np.int64) - first,
            np.asarray(action.cpu(), np.int64) - self.action_space.start,
        )
        try:
            rows = np.ravel_multi_index(moves, model.rewards.shape)
        except ValueError as error:
            raise ValueError(f"A state or an action is outside {self!r}.") from error
        rewards = model.rewards.ravel()[rows]
        if len(rows) and rewards.min() == -np.inf:
            move = Names(self.state_names, self.action_names).move(rows[rewards.argmin()])
            raise ValueError(f"The move from {move} is illegal.")
        drawn = draw_entries(listed.csr[0], listed.cumulative, rows, _uniform(len(rows), generator))
        successors = listed.successors[drawn].astype(np.int64)
        ended = np.zeros(len(rows), bool) if listed.terminated is None else listed.terminated[drawn]
        if model.payouts is not None:
            rewards = model.payouts[drawn]
        if self.reward_noise is not None:
            normal = torch.randn(len(rows), generator=generator, dtype=torch.float64).numpy()
            rewards += self.reward_noise.ravel()[rows] * normal
        if t + 1 == self.horizon:
            rewards += self.discount * self.terminal_rewards[successors] * ~ended
        return torch.from_numpy(successors + first), torch.from_numpy(rewards), torch.tensor(ended)

    def action_mask(self, state: Tensor, t: int) -> Tensor | None:
        """Legal actions [n, A], or None if all are."""
        if self.legal is None:
            return None
        legal = self.legal if self.legal.ndim == 2 else self.legal[t]
        return torch.from_numpy(legal)[state.cpu() - int(self.observation_space.start)]

    def sample_states(self, n: int, t: int, generator: torch.Generator) -> Tensor:
        """States [n] drawn uniformly, so that training covers them all."""
        drawn = torch.randint(self.states, (n,), generator=generator)
        return drawn + int(self.observation_space.start)


def _uniform(n: int, generator: torch.Generator) -> Array:
    return torch.rand(n, generator=generator, dtype=torch.float64).numpy()


def _space(names: Sequence[Any]) -> Discrete:
    counted = isinstance(names, range) and names.step == 1
    return Discrete(len(names), start=names[0] if counted else 0)
