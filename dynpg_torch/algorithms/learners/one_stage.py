"""The frame of exact SimPG, PG, NPG and HPMD, which train the whole policy at once."""

import copy
import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import nn

from dynpg_torch import exact, theory
from dynpg_torch.algorithms.learners.base import Learner, Objective
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.model import Assessment, all_logits
from dynpg_torch.policies import Stack, Table, make_network, make_policy
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.memory import require_memory
from dynpg_torch.updates.batch import objective
from dynpg_torch.updates.descent import trainable

_CHUNK_SECONDS = 0.5
_CHEAP_WORK = 2e6  # model entries, up to which extra solves are spent on the curves
_COPIES = 10  # arrays the size of Q that a step holds at once


class ExactOneStage(Learner):
    """Evaluates the policy on the model, and certifies it. A subclass takes the steps.

    Attributes:
        detail: Up to this many steps there is one a chunk; then chunks grow with the run.
        pace: A rough forecast of one step's seconds, from sizes alone.
        epsilon: The error to stop at. It is 0 if only `steps` was given.
        limit: The steps to stop at.
    """

    problem: TabularMDP
    detail = 128

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        length = problem.horizon or 1
        self.cells = length * problem.states * problem.actions
        require_memory(
            8 * _COPIES * self.cells, f"{settings.algorithm} on {problem!r}", "Use DynPG"
        )
        self.policy = make_policy(problem, self._network())
        self.follows_trainer = not isinstance(self.policy.network, Table)
        self.mu = problem.distribution(settings.mu, "mu")
        self.entropy = settings.entropy or 0.0
        self.lr = settings.at_stage("lr", 0)
        self.limit = settings.at_stage("steps", 0) or math.inf
        self.epsilon = settings.epsilon or 0.0
        self.stages = 1
        self.work = problem.at(0).transitions.size * length
        self.pace = 3e-4 + 3e-5 * length + 1e-7 * self.work
        self._assessed: Assessment | None = None

    def _network(self) -> nn.Module:
        mdp, settings = self.problem, self.settings
        assert settings.policy is not None
        if isinstance(settings.policy, str) or mdp.horizon is None:
            shape = (settings.hidden, settings.activation, mdp.horizon)
            return make_network(mdp, settings.policy, *shape)
        # A user's network knows nothing of time, so each step gets a copy, as under DynPG.
        network = make_network(mdp, settings.policy)
        stack = Stack([network], mdp.horizon)
        stack.networks.extend(copy.deepcopy(network) for _ in range(mdp.horizon - 1))
        stack.filled.fill_(mdp.horizon)
        return stack

    def default_epsilon(self, epsilon: float) -> None:
        """Stop at `epsilon`, unless the user said when to stop."""
        if self.limit == math.inf:
            self.epsilon = self.epsilon or epsilon

    def forecast(self, spread: float, natural: bool) -> None:
        """Set `seconds` for a run of equal steps, whose gap is about `spread / steps`."""
        # Natural steps and an entropy bonus both converge geometrically in the end.
        geometric = max(natural * theory.reward_bound(self.problem) / 1000, self.entropy / 30)
        steps = spread / max(self.epsilon, geometric) if self.epsilon else math.inf
        self.seconds = self.pace * min(steps, self.limit)

    def take_steps(self, count: int, generator: torch.Generator) -> bool:
        """Take up to `count` steps, calling `moved` for them. Returns whether to stop."""
        raise NotImplementedError

    def moved(self, steps: int = 1) -> None:
        """Count steps that changed the policy."""
        self.step += steps
        self.gradient_steps += steps
        self._assessed = None

    def chunk_size(self) -> int:
        """The most steps in the next chunk."""
        return max(1, min(1 + self.step // self.detail, int(_CHUNK_SECONDS / self.pace)))

    def advance(self, generator: torch.Generator) -> None:
        """Take a chunk of steps and certify the result."""
        count = int(min(self.chunk_size(), self.limit - self.step))
        self.done = self.take_steps(count, generator) or self.step >= self.limit
        self.stage = int(self.done)
        self.error_bound = self.loss(self.now)

    @property
    def now(self) -> Assessment:
        """The assessment of the policy as it stands."""
        if self._assessed is None:
            self._assessed = self.assess(all_logits(self.problem, self.policy).softmax(-1).numpy())
        return self._assessed

    def assess(self, probabilities: Array) -> Assessment:
        """The assessment of any policy [T, S, A]."""
        return Assessment(self.problem, probabilities, self.mu, self.entropy)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._assessed = None
        super()._load_from_state_dict(*arguments)

    @cached_property
    def optimum(self) -> exact.Solution:
        """The solution that gaps are measured from. No step depends on it."""
        if self.entropy:
            return exact.solve_regularised(self.problem, self.entropy)
        return exact.solve(self.problem, 1e-16 * theory.reward_bound(self.problem))

    @property
    def measured(self) -> bool:
        """Whether the optimum is worth computing."""
        return self.work <= _CHEAP_WORK

    def loss(self, assessed: Assessment) -> float:
        """A certified bound on a policy's loss in any state."""
        if not self.measured:
            return assessed.bound
        gap = np.abs(self.optimum.values - assessed.values[0]).max()
        return min(assessed.bound, float(gap) + 2 * self.optimum.error_bound)

    @property
    def fraction(self) -> float:
        """The share of the steps, or of the error's digits, that is behind."""
        if self.done or self.limit < math.inf or not self.error_bound:
            return 1.0 if self.done else self.step / self.limit
        start = theory.reward_bound(self.problem) * theory.effective_horizon(self.problem)
        digits = math.log(start / min(self.epsilon or 1e-8 * start, start / 2))
        return min(max(math.log(start / self.error_bound) / digits, 0.0), 0.99)

    def report(self) -> dict[str, float]:
        """The curves. With an entropy bonus, values and gaps include it."""
        now, initial = self.now, self.problem.initial
        bound = self.error_bound or 0.0
        curves = {"value": float(initial @ now.values[0]), "gap": bound, "error_bound": bound}
        curves["entropy"] = float(now.entropies.mean(0) @ self.mu)
        if self.measured:
            gaps = (self.optimum.values - now.values[0]).clip(0)
            curves.update(gap=float(initial @ gaps), mu_gap=float(self.mu @ gaps))
            curves["gradient_norm"] = float(np.linalg.norm(now.gradient))
        return curves

    def stage_objective(self) -> Objective:
        """Minus the mu-averaged value, as a function of the policy's parameters."""

        def loss() -> torch.Tensor:
            now = self.assess(all_logits(self.problem, self.policy).softmax(-1).numpy())
            batch = now.batch(now.visits, self.policy.device)
            surrogate = objective(self.policy, batch, self.entropy)
            # The surrogate has the value's gradient, but not its level.
            return surrogate.detach() - surrogate - float(self.mu @ now.values[0])

        return loss, trainable(self.policy)
