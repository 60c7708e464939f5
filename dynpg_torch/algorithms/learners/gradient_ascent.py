"""Exact SimPG and PG as published, and any other run of equal steps through autograd."""

import math
import warnings
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch

from dynpg_torch import theory
from dynpg_torch.algorithms.learners.mirror_rules import update_of
from dynpg_torch.algorithms.learners.one_stage import ExactOneStage
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.kernels.policy_gradient import ascend_policy
from dynpg_torch.policies import Table
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.updates.batch import objective
from dynpg_torch.updates.descent import trainable
from dynpg_torch.updates.gradient import Optimisation
from dynpg_torch.updates.natural import SAFE_KL, natural_step

_DENSE_STATES = 500  # past these, PG's kernel loses to a sparse solve
_FIRST_REVIEW = 2048
_LEAST_PROGRESS = 0.999  # of the gap, each time the run doubles in length


class GradientAscent(ExactOneStage):
    """Steps along the exact gradient, or a network's natural gradient, from `mu`.

    The published gradient methods stop on the mu-averaged gap, which is what their theorems
    bound. Otherwise every state that `mu` covers must be within epsilon.

    Attributes:
        review: The step count at which to ask whether the run still makes progress.
        gaps: The least gap at the last review, and since.
    """

    reads = frozenset(
        {"epsilon", "update", "lr", "steps", "mu", "entropy", "optimizer", "scheduler"}
        | {"hidden", "activation"}
    )
    remembered = ("optimizer_state", "review", "gaps")
    detail = 16
    measured = True

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.natural = update_of(settings) == "natural"
        custom = settings.optimizer or settings.scheduler
        Optimisation.check(update_of(settings), settings.lr, settings.optimizer, settings.scheduler)
        plain = not (self.follows_trainer or custom)
        self.closed_form = plain and bool(problem.horizon or problem.states <= _DENSE_STATES)
        self.converges = plain and not self.lr
        self.averaged = settings.paper and not self.natural
        self.lr = self.lr or self._published_step()
        self.default_epsilon(theory.reward_bound(problem) / 100)
        self.optimizer_state: list[Any] = []
        self.review, self.gaps = _FIRST_REVIEW, [math.inf, math.inf]

        if self.closed_form:
            solve = 0 if problem.horizon else 1e-10 * problem.states**2 * (30 + problem.states)
            self.pace = 1.5e-8 * self.cells + 2e-9 * self.work + solve
        else:
            self.pace = 2 * self.pace + 1e-6 * self.cells + 5e-3 * self.natural
        if not custom:
            # Late in a run, each row of a table loses about 1 / (lr * steps).
            rows = 1 if self.natural else self.cells / problem.actions
            self.forecast(rows / self.lr, self.natural)

    def _published_step(self) -> float:
        mdp = self.problem
        if self.natural:
            reach = theory.reward_bound(mdp) * theory.effective_horizon(mdp)
            return min(math.log(max(mdp.actions, 2)) / reach, 1 / (self.entropy or 1e-300))
        if mdp.horizon is None:
            return theory.pg_step_size(mdp, self.entropy)
        return min(theory.simpg_step_size(mdp), 1 / theory.smoothness(mdp, self.entropy))

    def take_steps(self, count: int, generator: torch.Generator) -> bool:
        """Take equal steps."""
        if not self.closed_form:
            self._autograd_steps(count)
        elif self._kernel_steps(count) < count:
            return True
        return self._gap() <= self.epsilon or self._stalled()

    def _gap(self) -> float:
        gaps = self.optimum.values - self.now.values[0]
        gap = float(self.mu @ gaps if self.averaged else gaps[self.mu > 0].max())
        return gap - 2 * self.optimum.error_bound if self.epsilon else math.inf

    def _stalled(self) -> bool:
        """Whether a run that no theorem covers has stopped getting closer."""
        if self.converges or self.limit < math.inf:
            return False
        self.gaps[1] = min(self.gaps[1], self._gap())
        if self.step < self.review:
            return False
        stalled = self.gaps[1] > max(_LEAST_PROGRESS * self.gaps[0], self.epsilon)
        self.review, self.gaps[0] = 2 * self.step, self.gaps[1]
        if stalled:
            warnings.warn(
                f"The gap has stayed at {self.gaps[1]:.3g}, above epsilon, so training stopped. "
                "Change lr, or set steps to go on regardless.",
                stacklevel=2,
            )
        return stalled

    @cached_property
    def _model(self) -> tuple[Any, ...]:
        """The kernel's view of the problem, with all time steps' outcomes joined."""
        mdp = self.problem
        starts, successors, weights = zip(
            *(step.transitions.listed.csr for step in mdp.dynamics), strict=True
        )
        offsets = np.cumsum([0, *map(len, weights[:-1])])
        return (
            (np.stack(starts).astype(np.int64) + offsets[:, None]).astype(np.uint64),
            np.concatenate(successors),
            np.concatenate(weights),
            np.stack([step.rewards for step in mdp.dynamics]),
            mdp.terminal_rewards,
            mdp.discount,
            mdp.horizon is not None,
        )

    def _kernel_steps(self, count: int) -> int:
        mdp, target = self.problem, math.inf
        if self.averaged and self.epsilon:
            target = float(self.mu @ self.optimum.values) - self.epsilon
        logits = (
            cast(Table, self.policy.network).logits.numpy().reshape(-1, mdp.states, mdp.actions)
        )
        taken = ascend_policy(
            *self._model, self.mu, float(self.entropy), logits, float(self.lr), count, target
        )
        if not np.isfinite(logits).all():
            raise ValueError(f"The logits overflowed at lr={self.lr:g}: lower it.")
        self.moved(taken)
        return taken

    def _autograd_steps(self, count: int) -> None:
        policy, settings = self.policy, self.settings
        optimisation = Optimisation(
            trainable(policy), self.lr, settings.optimizer, settings.scheduler, self.optimizer_state
        )
        for _ in range(count):
            batch = self.now.batch(self.now.visits, policy.device)
            if self.natural:
                natural_step(policy, batch, self.lr, SAFE_KL, self.entropy)
            else:
                optimisation.descend(-objective(policy, batch, self.entropy))
            self.moved()
            if self._gap() <= self.epsilon:
                break
        self.optimizer_state = optimisation.state()
