"""Mirror steps on a table with exact Q: HPMD, NPG, and the defaults of PG and SimPG."""

import math
from functools import cached_property
from typing import cast

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch import theory
from dynpg_torch.algorithms.learners.mirror_rules import divergence_of, homotopy_of, schedule_of
from dynpg_torch.algorithms.learners.one_stage import ExactOneStage
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.policies import Table
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.updates.mirror import largest_step, mirror_step

_LEVEL = 1e-9  # how near uniform HPMD's tied actions must be for it to stop
_PATIENCE = 8  # full-size steps that find nothing above rounding error


class MirrorSteps(ExactOneStage):
    """The step sizes and the divergence that tables and networks share."""

    reads = frozenset(
        {"epsilon", "update", "lr", "steps", "mu", "entropy", "divergence", "schedule", "tau"}
    )

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.reward = theory.reward_bound(problem)
        self.divergence, self.schedule = divergence_of(settings), schedule_of(settings)
        reach = self.reward * theory.effective_horizon(problem)
        natural = math.log(max(problem.actions, 2)) / reach
        self.homotopy = homotopy_of(settings, problem.discount, self.reward, natural)

    def weights(self) -> tuple[float, float]:
        """The next mirror step's `step` and `keep`."""
        step, keep = self.homotopy.at(self.step)
        if not self.entropy:
            return step, keep
        # The natural gradient of the regularised value. At its largest it is Newton's step.
        share = min(step * self.entropy, 1.0)
        return share / self.entropy, 1 - share


class MirrorTable(MirrorSteps):
    """Steps until the error is certified, and for HPMD on until tied actions are level.

    Attributes:
        calm: Full-size steps in a row that started within rounding error of the optimum.
        held: Q [T, S, A], once the policy is optimal. From then on only rounding would change it.
    """

    remembered = ("calm", "held")

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.calm = 0
        self.held: Array | None = None
        self.levels = self.homotopy.tau > 0
        if self.schedule == "constant":
            self.default_epsilon(self.reward / 100)
            self.forecast(1 / self.homotopy.lr + self.homotopy.tau, natural=True)
        elif not (self.levels or self.entropy):
            self.default_epsilon(1e-8 * min(1.0, self.reward))

    @property
    def logits(self) -> torch.Tensor:
        """A view [T * S, A] of the table."""
        return cast(Table, self.policy.network).weight.detach()

    def chunk_size(self) -> int:
        """Steps on a held Q need no evaluation, so they are not worth a point each."""
        return super().chunk_size() * (1 if self.held is None else 16)

    def take_steps(self, count: int, generator: torch.Generator) -> bool:
        """Take mirror steps."""
        if self.held is not None:
            return self._level_ties(self.held, count)
        for _ in range(count):
            now = self.now
            ties = theory.tie_tolerance(self.problem, now.best)
            finest = ties / (4 * theory.effective_horizon(self.problem))
            # Fast steps first make Q as exact as it can be, and level the ties afterwards.
            tolerance = finest if self.schedule == "fast" else ties
            full = self._step(now.q, tolerance)
            now = self.now
            if self.epsilon and self.loss(now) <= self.epsilon:
                return True
            self.calm = self.calm + 1 if full and now.regret.max() <= ties.max() else 0
            solved = (now.regret <= finest).all() and (self.calm > 1 or not self.entropy)
            if solved or self.calm >= _PATIENCE:
                if self.limit == math.inf and not self.levels:
                    return True
                self.held = now.q
                break
        return False

    def _step(self, q: Array, tolerance: Array) -> bool:
        """Step the table, and say whether a larger step would have done the same."""
        logits = self.logits
        step, keep = self.weights()
        margin = 0.0 if self.entropy else torch.from_numpy(tolerance).view(-1, 1)
        values = torch.from_numpy(q).view_as(logits)
        logits.copy_(mirror_step(logits, values, self.divergence, step, keep, margin))
        self.moved()
        return keep == 0 if self.entropy else step >= largest_step(margin)

    def _level_ties(self, q: Array, count: int) -> bool:
        best = q.max(-1)
        ties = theory.tie_tolerance(self.problem, best)
        tied = q >= (best - ties)[..., None]
        limit = torch.from_numpy(tied / tied.sum(-1, keepdims=True)).flatten(0, 1)
        logits = self.logits
        for _ in range(count):
            before = logits.clone()
            still = self._step(q, ties) and logits.equal(before)
            if self.limit < math.inf and still:
                # Every later step would repeat this one bit for bit.
                self.moved(int(self.limit) - self.step)
                return True
            if self.limit == math.inf and (logits.softmax(1) - limit).abs().max() <= _LEVEL:
                return True
        return False

    @cached_property
    def _optimal(self) -> Array:
        return theory.uniform_optimal_policy(self.problem) > 0

    def report(self) -> dict[str, float]:
        """The curves, and for HPMD how its probability is spread."""
        curves = super().report()
        if self.settings.algorithm == "HPMD" and self.measured:
            p, optimal = self.now.probabilities[0], self._optimal
            curves["suboptimal_mass"] = float(np.where(optimal, 0, p).sum(1).max())
            curves["least_optimal_mass"] = float(p[optimal].min())
        return curves
