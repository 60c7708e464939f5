"""Stochastic HPMD on a table: Monte Carlo Q, from rollouts that grow in length and number."""

import math
from functools import cached_property
from typing import cast

import numpy as np
import torch

from dynpg_torch import exact, theory
from dynpg_torch.algorithms.learners.base import Learner
from dynpg_torch.algorithms.learners.mirror_rules import divergence_of
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.model import all_logits
from dynpg_torch.estimators.tabular import Sampler
from dynpg_torch.policies import Table, make_network, make_policy
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.seeds import draw_seed
from dynpg_torch.updates.mirror import Homotopy, mirror_step

_ITERATIONS = 30
_GROWTH = 130  # of an iteration's share of the budget, from the first to the last
_ROLLOUTS = 1000  # for each move, in a default budget
_BUDGETS = (10**7, 10**9)
_CHUNK_STEPS = 2 * 10**7
_STEP_SECONDS = 2e-8


class SampledMirror(Learner):
    """By default the budget is spread over a fixed number of iterations, each larger than the last.

    The paper preset takes the published rollouts until the budget runs out. The model is used as
    a simulator, and for the curves.

    Attributes:
        total: The budget of simulator steps.
        sums: The current iteration's summed returns [S, A].
        count: Its rollouts so far, for each move.
    """

    problem: TabularMDP
    reads = frozenset({"lr", "steps", "divergence", "tau"})
    remembered = ("sums", "count")
    follows_trainer = False

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.policy = make_policy(problem, make_network(problem, "tabular"))
        self.divergence, self.sampler = divergence_of(settings), Sampler(problem)
        self.moves, self.stages = len(self.sampler.cells), 1
        self.sums, self.count = np.zeros((problem.states, problem.actions)), 0
        steps, lr = settings.at_stage("steps", 0), settings.at_stage("lr", 0)
        tau = 1.0 if settings.tau is None else settings.tau

        sweep = self.moves * math.ceil(6 / (1 - problem.discount))
        self.total: float = settings.max_env_steps or np.clip(_ROLLOUTS * sweep, *_BUDGETS).item()
        if settings.paper:
            self.iterations = steps or math.inf
            size = lr or math.sqrt(math.log(max(problem.actions, 2)))
            self.homotopy = Homotopy(size, problem.discount, 0.5, tau)
            if steps and not settings.max_env_steps:
                self.total = self._published_cost(steps)
        else:
            self.iterations = steps or min(max(int(self.total // sweep), 8), _ITERATIONS)
            low, high = problem.reward_range
            size = lr or 4 / (high - low or theory.reward_bound(problem))
            self.homotopy = Homotopy(size, _GROWTH ** (-1 / self.iterations), 1.5, tau)
        self.seconds = self.total * _STEP_SECONDS
        if self.total < (least := self.moves * self._length()):
            raise ValueError(
                f"One rollout from each state and action may take {least:,} steps: raise "
                "max_env_steps, or use DynPG."
            )

    def _published_cost(self, steps: int) -> float:
        if steps * math.log(self.problem.discount or 1e-8) < -100:
            raise ValueError(
                f"The published rollouts explode long before {steps} steps: take fewer."
            )
        sizes = (theory.sampled_hpmd_rollouts(self.problem, k) for k in range(steps))
        return self.moves * sum(map(math.prod, sizes))

    def _length(self) -> int:
        if self.settings.paper:
            return theory.sampled_hpmd_rollouts(self.problem, self.step)[0]
        wanted = (2 + 4 * (self.step + 1) / self.iterations) / (1 - self.problem.discount)
        return max(1, int(min(wanted, self.total / (self.moves * self.iterations))))

    def _missing(self, sweep: int) -> int:
        """The rollouts a move that the iteration still lacks, if each round takes `sweep` steps."""
        if self.settings.paper:
            return theory.sampled_hpmd_rollouts(self.problem, self.step)[1] - self.count
        share = (_GROWTH ** ((self.step + 1) / self.iterations) - 1) / (_GROWTH - 1)
        return max(int(share * self.total - self.env_steps) // sweep, 1 - self.count)

    def advance(self, generator: torch.Generator) -> None:
        """Roll out for a chunk, and take a mirror step if the iteration has its rollouts."""
        length, start = self._length(), self.env_steps
        sweep, stream = self.moves * length, self.ranks.own(generator)
        probabilities = all_logits(self.problem, self.policy)[0].softmax(1).numpy()
        # Episodes that end early leave steps over, so this may go round many times.
        while (rollouts := min(self._missing(sweep), self._affordable(sweep))) > 0:
            if self.env_steps - start >= _CHUNK_STEPS:
                return
            rollouts = min(rollouts, max(_CHUNK_STEPS // sweep, 1))
            own = self.ranks.share(rollouts)
            q, taken = self.sampler.q(probabilities, own, length, draw_seed(stream))
            self.sums += self.ranks.sum(torch.from_numpy(np.nan_to_num(q, neginf=0) * own)).numpy()
            self.count += rollouts
            self.env_steps += self.ranks.total(taken)
        self._update(self.count / (self.count + max(self._missing(sweep), 0)))
        self.done = (
            self.step >= self.iterations or self._affordable(self.moves * self._length()) < 1
        )
        self.stage = int(self.done)

    def _affordable(self, sweep: int) -> int:
        return int(self.total - self.env_steps) // sweep

    def _update(self, share: float) -> None:
        """Step on the mean returns. An iteration cut short takes only its `share` of the step."""
        legal = self.problem.at(0).rewards > -np.inf
        q = torch.from_numpy(np.where(legal, self.sums / max(self.count, 1), -np.inf))
        step, keep = self.homotopy.at(self.step)
        logits = cast(Table, self.policy.network).logits
        logits.copy_(mirror_step(logits, q, self.divergence, share * step, keep**share))
        self.sums, self.count = np.zeros_like(self.sums), 0
        self.step += 1
        self.gradient_steps += 1

    @property
    def fraction(self) -> float:
        """The share of the budget that is spent."""
        return 1.0 if self.done else self.env_steps / self.total

    @cached_property
    def _optimum(self) -> float:
        return exact.solve(self.problem).value

    def report(self) -> dict[str, float]:
        """The policy's true value, gap and entropy."""
        mdp = self.problem
        value = float(mdp.initial @ exact.policy_values(mdp, self.policy))
        entropy = self.policy.actions.entropy(all_logits(mdp, self.policy)).mean()
        return {"value": value, "gap": max(self._optimum - value, 0), "entropy": float(entropy)}
