"""Backward stages whose Q comes from the model, and their default: the greedy step."""

import math
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray as Array
from torch import nn

from dynpg_torch import exact
from dynpg_torch.algorithms.learners.base import Learner, Objective
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.exact.bellman import residual_range
from dynpg_torch.exact.solver import make_greedy
from dynpg_torch.policies import Stack, Table, TableStack, make_network, make_policy
from dynpg_torch.policies.stack import frozen_copy
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory import error_terms, reward_bound
from dynpg_torch.updates.batch import Batch, objective

_POINTS = 25  # on the curves of a run whose stages are cheap
_CHUNK_WORK = 3e8  # multiply-adds, a few tenths of a second
_CHEAP_WORK = 1e8  # the most that is spent on solving the problem only to draw the gap
_CURVE_STATES = 4096


class ExactStages(Learner):
    """The frame of exact DynPG, DynNPG and DynAC. A subclass solves each stage's bandit.

    The frozen future is held as its values, so a stage costs one backup whatever the horizon.

    Attributes:
        live: The policy being trained.
        values: The frozen future's values [S].
        regret: The stages' own errors, discounted and summed.
    """

    problem: TabularMDP
    remembered: tuple[str, ...] = ("values", "regret")
    greedy = False

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        if problem.horizon is not None and settings.stages:
            raise ValueError("With a horizon there is one stage per time step: leave out stages.")
        assert settings.policy is not None
        network = make_network(problem, settings.policy, settings.hidden, settings.activation)
        self.follows_trainer = not isinstance(network, Table)
        self.live = make_policy(problem, network)
        self.live.legal = None if problem.horizon else self.live.legal
        self.frozen = self._empty_stack(network)
        stack = None if self.frozen is None else make_policy(problem, self.frozen)
        self.policy = stack if stack is not None and problem.horizon else self.live
        self.stack = None if problem.horizon else stack
        self.stages = problem.horizon or settings.stages
        self.epsilon = settings.epsilon or 1e-8 * min(1.0, reward_bound(problem))
        self.mu = problem.distribution(settings.mu, "mu")
        self.values, self.regret = problem.terminal_rewards, 0.0
        self.q = np.empty((problem.states, problem.actions))
        self.curves: dict[str, float] = {}
        self._newest: tuple[int, float, Array, Array] | None = None

    def _empty_stack(self, network: nn.Module) -> Stack | TableStack | None:
        mdp = self.problem
        if mdp.horizon is None and self.settings.algorithm == "DynAC":
            return None
        if isinstance(network, Table):
            growing = mdp.horizon is None
            return TableStack(mdp.states, mdp.actions, mdp.horizon or 1, self.greedy, growing)
        return Stack([frozen_copy(network)], mdp.horizon)

    def train_stage(self, best: Array, choice: Array, generator: torch.Generator) -> Array | None:
        """Work on the bandit `self.q` [S, A], whose row maxima `best` are at `choice` [S].

        Returns:
            The table to freeze (probabilities [S, A] or actions [S]), or None to end the chunk
            with the stage unfinished.
        """
        raise NotImplementedError

    @property
    def t(self) -> int:
        """The time step being trained, or last trained."""
        return max((self.problem.horizon or 0) - 1 - self.stage, 0)

    @property
    def logits(self) -> torch.Tensor:
        """The live policy's logits [S, A], where it is a table."""
        assert isinstance(self.live.network, Table)
        return self.live.network.logits

    def stages_per_chunk(self) -> int:
        """Lightning's own cost per chunk would dwarf a cheap stage."""
        wanted = math.ceil(self.stages / _POINTS) if self.stages else 1 + self.stage // 3
        work = self.problem.at(0).transitions.size + 30_000
        return max(1, min(wanted, int(_CHUNK_WORK // work)))

    def advance(self, generator: torch.Generator) -> None:
        """Train some stages, or a part of one."""
        mdp, trained, self._newest = self.problem, [], None
        stage, values, bound = self.stage, self.values, self.error_bound
        for _ in range(self.stages_per_chunk()):
            _, best, choice = exact.back_up(mdp, values, self.t, self.q)
            table = self.train_stage(best, choice, generator)
            if table is None:
                break
            achieved = best if table is choice else exact.expectation(table, self.q)
            self._newest = (self.stage, self.regret, values, achieved)
            bound, converged = self._certify(values, best, achieved)
            if isinstance(self.frozen, TableStack):
                trained.append(table if self.greedy else self.logits.numpy().copy())
            elif self.frozen is not None:
                self.frozen.push(self.live.network)
            values = achieved
            self.stage, self.step = self.stage + 1, 0
            if self.stage == self.stages or (converged and not self.stages):
                self.done = True
                break
        if trained and isinstance(self.frozen, TableStack):
            self.frozen.push(np.stack(trained))
        self._observe(choice, values if table is not None else None)
        # In a discounted run the policy in hand has moved on from the one last certified.
        moved = mdp.horizon is None and self.step
        self.values, self.error_bound = values, None if moved or stage == self.stage else bound

    def _certify(self, values: Array, best: Array, achieved: Array) -> tuple[float | None, bool]:
        """A bound on the finished policy's loss, and whether more stages would be of no use."""
        mdp = self.problem
        transitions = mdp.at(self.t).transitions
        own = 0.0 if achieved is best else max(float((best - achieved).max()), 0.0)
        self.regret = mdp.discount * self.regret + own
        if mdp.horizon is not None:
            self.regret += exact.rounding(transitions.widest, best)
            return None if self.t else self.regret, False
        bound, floor = exact.greedy_bound(mdp, values, best, achieved)
        if bound <= max(self.epsilon, 2 * floor) or achieved is best:
            return bound, bound <= max(self.epsilon, 2 * floor)
        # With a fixed effort a stage, the values settle while the bound is still above epsilon.
        low, high = residual_range(achieved - values, transitions.leaks)
        settled = (high - low) / (1 - mdp.discount) <= max(self.epsilon / 4, 4 * floor)
        forgotten = mdp.discount**self.stage * reward_bound(mdp) / (1 - mdp.discount) ** 2
        return bound, settled or forgotten <= self.epsilon / 4

    def _observe(self, choice: Array, values: Array | None) -> None:
        """Note the curve values of the stage last worked on."""
        rows = slice(None, None, math.ceil(len(self.q) / _CURVE_STATES))
        q, mu = self.q[rows], self.mu[rows]
        if self.greedy:
            assert values is not None  # a greedy stage is never left half done
            if self.policy is self.live:
                make_greedy(self.logits, choice)
            # The gradient where the one step starts; where it ends there is none.
            probabilities = (q > -np.inf) / (q > -np.inf).sum(1, keepdims=True)
            entropy = 0.0
        else:
            whole = self.probabilities()
            values = exact.expectation(whole, self.q) if values is None else values
            probabilities = whole[rows]
            logs = np.log(np.where(probabilities > 0, probabilities, 1))
            entropy = -float(mu @ (probabilities * logs).sum(1) / (mu.sum() or 1))
        advantage = np.where(q > -np.inf, q, 0) - exact.expectation(probabilities, q)[:, None]
        norm = (np.square(mu[:, None] * probabilities * advantage).sum() * rows.step) ** 0.5
        value = self.problem.start_value(values)
        self.curves.update(value=value, gradient_norm=float(norm), entropy=entropy)

    @torch.no_grad()
    def probabilities(self) -> Array:
        """The live policy [S, A] on the current bandit."""
        return self.batch().outputs(self.live).cpu().double().softmax(1).numpy()

    def batch(self) -> Batch:
        """Every state, weighted by mu, with the current bandit's Q."""
        q, mu = (torch.from_numpy(x).to(self.live.device) for x in (self.q, self.mu))
        return Batch(torch.arange(len(q), device=q.device), q, weights=mu)

    @cached_property
    def _optimum(self) -> float | None:
        mdp = self.problem
        work = (mdp.at(0).transitions.size + 10_000) * (mdp.horizon or 1000)
        return exact.solve(mdp).value if work <= _CHEAP_WORK or not self.greedy else None

    def report(self) -> dict[str, float]:
        """The curves. A finished discounted run reports the stationary policy's own value."""
        curves, mdp = dict(self.curves), self.problem
        if self.done and mdp.horizon is None:
            curves["value"] = self._stationary_value()
        if self.error_bound is not None:
            curves["error_bound"] = self.error_bound
        if self._newest and mdp.horizon is None:
            terms = vars(error_terms(mdp, *self._newest))
            curves.update({f"error/{name}": term for name, term in terms.items()})
        if self._optimum is not None:
            curves["gap"] = abs(self._optimum - curves["value"])
        elif self.error_bound is not None:
            curves["gap"] = self.error_bound
        return curves

    def _stationary_value(self) -> float:
        values = exact.policy_values(self.problem, self.policy, self.greedy or self.follows_trainer)
        return self.problem.start_value(values)

    def stage_objective(self) -> Objective:
        """The current bandit's loss, at the live policy, or at the greedy step's uniform start."""
        mdp, policy, batch = self.problem, self.live, self.batch()
        q = exact.q_values(mdp, self.values, self.t) if not self.done else self.q.copy()
        batch = Batch(batch.x, torch.from_numpy(q).to(batch.q), weights=batch.weights)
        if self.greedy:
            policy = make_policy(mdp, Table(mdp.states, mdp.actions))
            policy.legal = None
        return lambda: -objective(policy, batch), list(policy.parameters())


class GreedyStages(ExactStages):
    """One natural-gradient step of unbounded size a stage, which solves a table's bandit."""

    reads = frozenset({"epsilon", "stages"})
    greedy = True

    def train_stage(self, best: Array, choice: Array, generator: torch.Generator) -> Array:
        """Take the best actions."""
        self.gradient_steps += 1
        return choice
