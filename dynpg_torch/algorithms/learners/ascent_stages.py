"""Exact stages that take a set number of steps from a fresh start, as published."""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch.algorithms.learners.exact_stages import ExactStages
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.kernels.ascent import ascend
from dynpg_torch.kernels.compile import spread
from dynpg_torch.policies import Table
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory import dynpg_schedule, reward_bound
from dynpg_torch.updates.batch import objective
from dynpg_torch.updates.gradient import descend

_POINTS = 50
_CHUNK_SECONDS = 0.25
_KERNEL_SECONDS = 3e-9  # per table entry and step
_AUTOGRAD_SECONDS = 3e-4  # per step


class AscentStages(ExactStages):
    """Gradient or natural-gradient ascent, with the theorems' step sizes and counts by default."""

    reads = frozenset(
        {"epsilon", "stages", "update", "lr", "steps", "mu", "optimizer", "scheduler"}
        | {"hidden", "activation"}
    )
    remembered = (*ExactStages.remembered, "optimizer_state")

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.natural = (settings.update or settings.algorithm) in ("natural", "DynNPG")
        custom = settings.optimizer or settings.scheduler
        self.closed_form = isinstance(self.live.network, Table) and not custom
        self.epsilon = settings.epsilon or reward_bound(problem) / 100
        self.plan = dynpg_schedule(problem, self.epsilon, settings.mu, self.natural)
        if settings.paper:
            self.stages = self.stages or len(self.plan.steps)
        self.start = copy.deepcopy(self.live.network.state_dict())
        self.optimizer_state: list[Any] = []

        self.total = sum(map(self._steps, range(self.stages or len(self.plan.steps))))
        pace = self.q.size * _KERNEL_SECONDS + (0 if self.closed_form else _AUTOGRAD_SECONDS)
        if self.natural and self.closed_form:
            self.chunk = self.total
        else:
            self.seconds = self.total * pace
            self.chunk = max(1, min(self.total // _POINTS, int(_CHUNK_SECONDS / pace)))
        self.left = 0

    def _steps(self, stage: int) -> int:
        planned = self.plan.steps[min(stage, len(self.plan.steps) - 1)]
        return self.settings.at_stage("steps", stage) or planned

    @property
    def fraction(self) -> float:
        """The share of all steps that has been taken."""
        return self.gradient_steps / self.total

    def advance(self, generator: torch.Generator) -> None:
        """Take about `chunk` steps."""
        self.left = self.chunk
        super().advance(generator)

    def train_stage(self, best: Array, choice: Array, generator: torch.Generator) -> Array | None:
        """Take the stage's next steps."""
        if not self.step:
            self.live.network.load_state_dict(self.start)
        planned = self.plan.step_sizes[min(self.stage, len(self.plan.steps) - 1)]
        lr, wanted = self.settings.at_stage("lr", self.stage) or planned, self._steps(self.stage)
        steps = min(wanted - self.step, max(self.left, 1))
        if not self.closed_form:
            self._autograd_steps(lr, steps)
        elif self.natural:
            # Q is fixed and softmax ignores a shift, so all the steps add up to one.
            gain = np.where(self.q > -math.inf, self.q - best[:, None], 0)
            self.live.network.logits.add_(torch.from_numpy(gain), alpha=float(lr * steps))
        else:
            arguments = (self.live.network.logits.numpy(), self.q, lr * self.mu, steps)
            spread(ascend, len(self.q), 2 * self.q.size * steps, *arguments)
        self.left -= steps
        self.step += steps
        self.gradient_steps += steps
        return self.probabilities() if self.step == wanted else None

    def _autograd_steps(self, lr: float, steps: int) -> None:
        make, parameters = self.settings.optimizer, self.live.parameters()
        optimizer = make(parameters) if make else torch.optim.SGD(parameters, float(lr))
        parts = [optimizer]
        if self.settings.scheduler:
            parts.append(self.settings.scheduler(optimizer))
        for part, state in zip(parts, self.optimizer_state if self.step else (), strict=False):
            part.load_state_dict(state)
        batch = self.batch()
        for _ in range(steps):
            descend(-objective(self.live, batch), optimizer)
            for scheduler in parts[1:]:
                scheduler.step()
        self.optimizer_state = [part.state_dict() for part in parts]
