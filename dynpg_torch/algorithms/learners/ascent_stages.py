"""Exact stages that take a set number of steps from a fresh start, as published."""

import copy
from typing import Any

import torch
from numpy import ndarray as Array

from dynpg_torch.algorithms.learners.exact_stages import ExactStages
from dynpg_torch.algorithms.learners.mirror_rules import divergence_of, update_of
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.kernels.ascent import ascend
from dynpg_torch.kernels.compile import spread
from dynpg_torch.policies import Table
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory import dynpg_schedule, reward_bound
from dynpg_torch.updates.batch import objective
from dynpg_torch.updates.descent import trainable
from dynpg_torch.updates.gradient import Optimisation
from dynpg_torch.updates.mirror import mirror_fit, mirror_step
from dynpg_torch.updates.natural import SAFE_KL, natural_step

_POINTS = 50
_CHUNK_SECONDS = 0.25
# On a large table, a point on the curves costs as much as dozens of the kernel's steps.
_LARGE_TABLE, _WORTH_A_POINT = 10_000, 256
_KERNEL_SECONDS = 3e-9  # per table entry and step
_NETWORK_SECONDS = {"gradient": 3e-4, "natural": 5e-3, "mirror": 5e-2}  # per step
_NETWORK_STEPS = {"natural": 24, "mirror": 1}
_FIT_STEPS = 50


class AscentStages(ExactStages):
    """Gradient, natural or mirror steps, with the theorems' step sizes and counts by default.

    Outside the paper preset, natural and mirror stages cover the theorem's whole distance in as
    few steps as they can, unless `lr` or `steps` is given.
    """

    reads = frozenset(
        {"epsilon", "stages", "update", "lr", "steps", "mu", "optimizer", "scheduler"}
        | {"hidden", "activation", "divergence"}
    )
    remembered = (*ExactStages.remembered, "optimizer_state")

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.update, self.divergence = update_of(settings), divergence_of(settings)
        plain, custom = self.update == "gradient", settings.optimizer or settings.scheduler
        Optimisation.check(self.update, settings.lr, settings.optimizer, settings.scheduler)
        self.closed_form = isinstance(self.live.network, Table) and not custom
        self.hurried = not (plain or settings.paper or settings.lr or settings.steps)
        if not (self.hurried and self.closed_form):
            self.epsilon = settings.epsilon or reward_bound(problem) / 100
        self.plan = dynpg_schedule(problem, self.epsilon, settings.mu, natural=not plain)
        if settings.paper:
            self.stages = self.stages or len(self.plan.steps)
        self.start = copy.deepcopy(self.live.network.state_dict())
        self.optimizer_state: list[Any] = []

        self.total = sum(self._effort(h)[1] for h in range(self.stages or len(self.plan.steps)))
        if self.total >= 2**63:
            raise ValueError(
                f"The theorem asks for {float(self.total):.2g} steps, too many to count. Raise "
                'epsilon, set steps, or leave out preset="paper".'
            )
        pace = self.q.size * _KERNEL_SECONDS
        pace += 0 if self.closed_form else _NETWORK_SECONDS[self.update]
        if self.closed_form and not plain:
            self.chunk = self.total
        else:
            self.seconds = self.total * pace
            self.chunk = max(1, min(self.total // _POINTS, int(_CHUNK_SECONDS / pace)))
            if self.closed_form and self.q.size > _LARGE_TABLE:
                self.chunk = max(self.chunk, _WORTH_A_POINT)
        self.left = 0

    def _effort(self, stage: int) -> tuple[float, int]:
        """A stage's step size and step count."""
        planned = min(stage, len(self.plan.steps) - 1)
        lr, steps = float(self.plan.step_sizes[planned]), self.plan.steps[planned]
        if self.hurried:
            few = 1 if self.closed_form else _NETWORK_STEPS[self.update]
            return lr * steps / few, few
        given = self.settings.at_stage
        return given("lr", stage) or lr, given("steps", stage) or steps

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
            self.optimizer_state = []
        lr, wanted = self._effort(self.stage)
        steps = min(wanted - self.step, max(self.left, 1))
        if not self.closed_form:
            self._autograd_steps(lr, steps, generator)
        elif self.update == "gradient":
            arguments = (self.logits.numpy(), self.q, lr * self.mu, steps)
            spread(ascend, len(self.q), 2 * self.q.size * steps, *arguments)
        else:
            # Q is fixed and an action that drops out never returns, so the steps add up to one.
            logits = self.logits
            logits.copy_(mirror_step(logits, torch.from_numpy(self.q), self.divergence, lr * steps))
        self.left -= steps
        self.step += steps
        self.gradient_steps += steps
        return self.probabilities() if self.step == wanted else None

    def _autograd_steps(self, lr: float, steps: int, generator: torch.Generator) -> None:
        policy, batch, settings = self.live, self.batch(), self.settings
        optimisation = Optimisation(
            trainable(policy), lr, settings.optimizer, settings.scheduler, self.optimizer_state
        )
        for _ in range(steps):
            if self.update == "gradient":
                optimisation.descend(-objective(policy, batch))
            elif self.update == "natural":
                natural_step(policy, batch, lr, SAFE_KL)
            else:
                target = mirror_step(batch.outputs(policy), batch.q, self.divergence, lr)
                mirror_fit(policy, batch, target, _FIT_STEPS, generator)
        self.optimizer_state = optimisation.state()
