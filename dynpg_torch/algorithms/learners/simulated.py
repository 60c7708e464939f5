"""What all learners on a simulator share: the check, the step budget and the default network."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dynpg_torch.algorithms.learners.base import Learner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.critic import Critic, TableCritic, neural_critic
from dynpg_torch.policies import DiscreteActions, Network, Table, make_network
from dynpg_torch.policies.build import RANKED
from dynpg_torch.problems.checker import CHECK_STEPS, check_simulator
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import OutOfStepsError, Stepper
from dynpg_torch.problems.tabular import TabularMDP

HIDDEN = (32, 32)


class SimulatorLearner(Learner):
    """Draws samples inside `sampling`, and ends the run when `max_env_steps` cuts one short.

    Attributes:
        curves: What `report` gives after the current chunk.
    """

    def __init__(self, problem: Simulator, settings: Settings) -> None:
        super().__init__(problem, settings)
        if not isinstance(problem, TabularMDP):
            if self.budget <= CHECK_STEPS:
                raise ValueError(
                    f"max_env_steps is {settings.max_env_steps}, and checking the simulator may "
                    f"take {CHECK_STEPS} steps. Raise it."
                )
            self.env_steps = check_simulator(problem)
        self.stepper = Stepper(problem)
        self.discrete = isinstance(self.stepper.head, DiscreteActions)
        self.curves: dict[str, float] = {}

    def new_network(self, kind: Any = None, horizon: int | None = None) -> Network | Table:
        """A fresh network of the policy's kind, or of `kind`."""
        settings = self.settings
        kind = settings.policy if kind is None else kind
        return make_network(
            self.problem,
            kind,
            settings.hidden or HIDDEN,
            settings.activation or "silu",
            horizon,
            RANKED * self.discrete,
        )

    def new_critic(self) -> Critic | None:
        """DynAC's critic: by default a table beside a table, and otherwise an MLP."""
        settings, observations = self.settings, self.stepper.observations
        if settings.algorithm != "DynAC":
            if settings.critic is not None:
                raise ValueError(f"{settings.algorithm} has no critic: use DynAC, or leave it out.")
            return None
        kind = settings.critic
        if kind is None:
            kind = "tabular" if settings.policy == "tabular" else "mlp"
        if kind != "tabular":
            return neural_critic(observations, kind, settings.hidden or HIDDEN)
        if observations.states is None:
            raise ValueError('A table needs Discrete observations: use critic="mlp".')
        return TableCritic(observations.states)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Count the block's steps against the budget. The block must not talk to other ranks."""
        stepper, spent = self.stepper, False
        stepper.steps = 0
        stepper.limit = self.budget // self.ranks.size if self.budget < math.inf else math.inf
        try:
            yield
        except OutOfStepsError:
            spent = True
        self.env_steps += self.ranks.total(stepper.steps)
        if self.ranks.total(int(spent)):
            raise OutOfStepsError

    def share(self, rows: float) -> int:
        """The rows that each rank samples, so that together they have at least `rows`."""
        return max(math.ceil(int(rows) / self.ranks.size), 1)

    def train_chunk(self, generator: torch.Generator) -> None:
        """The work of `advance`."""
        raise NotImplementedError

    def advance(self, generator: torch.Generator) -> None:
        """Run one chunk."""
        self.curves = {}
        try:
            self.train_chunk(generator)
        except OutOfStepsError:
            self.done = True

    def report(self) -> dict[str, float]:
        """The curves that the last chunk measured."""
        return self.curves
