"""DynPG and DynNPG in an environment, which reaches each stage's states by rolling in."""

import math

import torch
from torch import Tensor, nn

from dynpg_torch.algorithms.learners.actor_critic import NETWORK_SETTINGS, TIMED, ActorCritic
from dynpg_torch.algorithms.learners.contested import ContestedLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.exploration import Deviating
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import Stack, Table, make_policy
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.updates.greedy import rank_logits

_FIT_STEPS, _FEWEST_EPISODES, _MOST_EPISODES, _MOST_STEPS = 48, 32, 2000, 20_000
# A table's earlier samples keep this weight at each new pass, as their future has changed.
_STALE = 0.5
_IDLE_PASSES = 3


class RolledIn(ContestedLearner):
    """Each episode gives one sample: roll in, act at random once, then follow the frozen future.

    A stage fits Q to those returns and becomes greedy in it. Passes run backwards from the latest
    time step reached, and each rolls in with the last one's policy, so it can reach further.

    Without a horizon, or past `TIMED` steps, the future is the last stage's policy repeated, and
    each stage is a pass.

    Attributes:
        steps: The number of time steps with a policy of their own.
        time: The time step that the next stage trains.
        reach: The latest time step at which an episode has acted.
        idle: The passes finished since progress was last made.
        tallies: For a table, each move's weighted count and total return [2, steps, S, A].
    """

    reads = ContestedLearner.reads | NETWORK_SETTINGS
    remembered = (*ContestedLearner.remembered, "time", "reach", "idle")
    tallies: Tensor

    def __init__(self, problem: GymnasiumProblem, settings: Settings) -> None:
        super().__init__(problem, settings)
        horizon = problem.horizon if (problem.horizon or math.inf) <= TIMED else None
        self.steps, self.time, self.reach, self.idle = horizon or 1, 0, -1, 0
        self.largest_round = min(_MOST_EPISODES * self.length, _MOST_STEPS)
        self.pair: ActorCritic | None = None
        network: nn.Module
        if settings.policy == "tabular":
            if unread := settings.options() & NETWORK_SETTINGS:
                raise ValueError(
                    f"A table is fitted exactly: leave out {', '.join(sorted(unread))}."
                )
            shape = (int(problem.observation_space.n), int(problem.action_space.n))
            network = Table(*shape, horizon)
            self.register_buffer("tallies", torch.zeros(2, self.steps, *shape).double())
        else:
            self.pair = ActorCritic(problem, settings, None)
            network = self.pair.actor
            if horizon:
                network = stack = Stack([self.pair.actor], horizon)
                for _ in range(horizon):
                    stack.push(self.pair.actor)
        self.begin(make_policy(problem, network))

    def learn(self, generator: torch.Generator) -> None:
        """Run one stage, and enter the policy in the contest if that ends a pass."""
        if self.reach < 0:
            self._sample(range(self.length, self.length + 1), generator, self.round_steps)
            self.time = min(self.reach, self.steps - 1)
            return
        # Half of what is left is kept for another pass, which rolls in with a trained policy.
        steps = max(self.round_steps, _FEWEST_EPISODES * self.longest)
        steps = min(steps, max(self.learning_budget / (self.time + 1 + self.steps / 2), 1))
        timed = self.actor.horizon is not None
        times = range(self.time, self.time + 1) if timed else range(self.reach // 2 + 1)
        bandit = self._sample(times, generator, steps)
        if len(bandit):
            self._fit_table(bandit) if self.pair is None else self._fit_network(bandit, generator)
        self.stage, self.time = self.stage + 1, self.time - 1
        if self.time < 0 or self.learning_budget <= 0:
            self.time, self.idle = min(self.reach, self.steps - 1), self.idle + 1
            self.enter(generator, steps / 2)

    def train_round(self, generator: torch.Generator) -> None:
        """Run a round, and note whether it made progress."""
        before = self.progressed
        super().train_round(generator)
        if self.progressed > before:
            self.idle = 0

    @property
    def stalled(self) -> bool:
        """Whether progress has ended. Only a whole pass can show any."""
        return self.idle >= _IDLE_PASSES and super().stalled

    def _sample(self, times: range, generator: torch.Generator, steps: float) -> Visits:
        """Each episode's random action, as an episode of one step that pays the return after it."""
        behaviour = Deviating(self.actor, self.ranks.own(generator), times)
        parts = self.play(behaviour, generator, steps)
        # The budget may have ended the last episodes before their first step.
        unplayed = len(parts[self.ranks.rank].lengths) - len(behaviour.turns)
        turns = self.ranks.gather(torch.tensor(behaviour.turns + [-1] * unplayed))
        visits = Visits.joined(parts)
        self.reach = max(self.reach if self.steps > 1 else 0, self.longest - 1)
        whole = ~visits.cut[visits.last][visits.episode]
        rows = ((visits.t == turns[visits.episode]) & ~visits.last & whole).nonzero()[:, 0]
        discount = self.problem.discount
        tails = None if self.problem.horizon else self._values(visits)[visits.last]
        return visits.bandit(rows, visits.to_go(discount, tails)[rows])

    def _values(self, visits: Visits) -> Tensor:
        """The last stage's values [n], which carry returns past a time limit."""
        if self.pair is not None:
            return self.pair.values(visits).double()
        count, total = self.tallies[:, 0, visits.x]
        return (total / count).nan_to_num(-math.inf).amax(1).nan_to_num(neginf=0)

    def _fit_table(self, bandit: Visits) -> None:
        tallies, moves = self.tallies[:, self.time].mul_(_STALE), bandit.moves
        cells, returns = (bandit.x[moves], bandit.action[moves]), bandit.reward[moves]
        tallies[0].index_put_(cells, torch.ones_like(returns), accumulate=True)
        tallies[1].index_put_(cells, returns, accumulate=True)
        logits = self.actor.network.logits.view(self.steps, *tallies.shape[1:])
        # A state without samples at a time step borrows the choice made in this stage.
        blank = ~self.tallies[0].any(2)
        blank[self.time] = True
        fresh = blank & tallies[0].any(1)
        q = (tallies[1] / tallies[0]).nan_to_num(-math.inf)
        logits.copy_(rank_logits(q).where(fresh[..., None], logits))
        self.gradient_steps += 1

    def _fit_network(self, bandit: Visits, generator: torch.Generator) -> None:
        assert self.pair is not None
        descent = self.pair.descent(self.stage, _FIT_STEPS)
        self.pair.improve(bandit, bandit.reward, 0.0, 1, descent, generator)
        self.gradient_steps += 1 + descent.taken
        self.curves["gradient_norm"] = descent.gradient_norm
        if isinstance(stack := self.actor.network, Stack):
            # Steps never reached take the latest policy that was trained.
            for t in range(self.time, self.steps if self.time >= self.reach else self.time + 1):
                stack.at(t).load_state_dict(self.pair.actor.state_dict())
