"""What all learners in a Gymnasium environment share: playing, the step budget and patience."""

import math

import torch
from torch import Tensor

from dynpg_torch.algorithms.learners.base import Learner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.episodes import MOST_COPIES, Behaviour, Environments
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.problems.problem import episode_length

# With no horizon and no time limit, an episode ends where the discount falls below this. It is
# never very short, or the states far from a reset would not be seen.
_NEGLIGIBLE, _SHORTEST = 1e-2, 100
_GROWTH, _SMALLEST_ROUND = 0.15, 200
EPISODES_FOR_TARGET = 10


class EpisodicLearner(Learner):
    """Learns in rounds of whole episodes, so no environment holds state between chunks.

    Attributes:
        patience: The fewest steps without progress after which training stops.
        largest_round: The most steps that a round aims for.
        longest: The length of the last round's longest episode.
        progressed: `env_steps` when progress was last made.
        curves: What `report` gives after the current chunk.
    """

    reads = frozenset({"target_return"})
    remembered: tuple[str, ...] = ("longest", "progressed")
    # Environments live on the CPU, and each of their steps waits for the policy.
    follows_trainer = False
    patience, largest_round = 20_000, 4000

    def __init__(self, problem: GymnasiumProblem, settings: Settings) -> None:
        super().__init__(problem, settings)
        unlimited = max(episode_length(problem, _NEGLIGIBLE), _SHORTEST)
        self.length = problem.horizon or problem.time_limit or unlimited
        self.environments = Environments(problem, self.length)
        self.longest, self.progressed = self.length, 0
        self.curves: dict[str, float] = {}

    @property
    def round_steps(self) -> int:
        """The steps to gather before learning again: a fixed share of those taken so far."""
        return int(min(max(_GROWTH * self.env_steps, _SMALLEST_ROUND), self.largest_round))

    def play(
        self, behaviour: Behaviour, generator: torch.Generator, steps: float, most: float = math.inf
    ) -> list[Visits]:
        """Play whole episodes for about `steps` steps, broken off at `most` or at the budget.

        Returns:
            Each rank's episodes, numbered as its `behaviour` saw them.
        """
        ranks, steps = self.ranks, steps / self.ranks.size
        copies = min(max(round(steps / min(2 * self.longest, self.length)), 1), MOST_COPIES)
        most = min(max(most, 1), self.budget)
        budget = ranks.share(math.ceil(most)) if most < math.inf else math.inf
        own = self.environments.play(behaviour, ranks.own(generator), copies, 1, steps, budget)
        visits = own.mapped(ranks.gather)
        self.env_steps += len(visits.moves)
        self.longest = max(int(visits.t.max()), 1)
        sizes = ranks.gather(torch.tensor([len(own)])).tolist()
        columns = (column.split(sizes) for column in visits.columns().values())
        return [Visits(*part) for part in zip(*columns, strict=True)]

    def returns(self, visits: Visits) -> tuple[Tensor, Tensor]:
        """The discounted and the undiscounted returns of the episodes that were played out."""
        whole = ~visits.cut[visits.last]
        discounted = visits.returns(self.problem.horizon, self.problem.discount)
        return discounted[whole], visits.totals(visits.reward)[whole]

    def train_round(self, generator: torch.Generator) -> None:
        """The work of `advance`. It sets `progressed`, and `done` if the target is met."""
        raise NotImplementedError

    def advance(self, generator: torch.Generator) -> None:
        """Run one round, and stop if the budget is spent or progress has ended."""
        self.curves = {}
        self.train_round(generator)
        self.done = self.done or self.stalled or self.budget <= 0

    @property
    def stalled(self) -> bool:
        """Whether progress has ended."""
        # A budget says how long the user is prepared to wait.
        wait = max(self.patience, 40 * self.longest, (self.settings.max_env_steps or 0) / 2)
        return self.env_steps - self.progressed > max(wait, 2 * self.progressed)

    def extend(self) -> None:
        """Carry on, with fresh patience."""
        self.done, self.progressed = False, self.env_steps

    def report(self) -> dict[str, float]:
        """The curves that the last round measured."""
        return self.curves

    def close(self) -> None:
        """Close the environments."""
        self.environments.close()
