"""DynPG and DynNPG in an environment, which reaches each stage's states by rolling in."""

import math

import torch
from torch import Tensor, nn

from dynpg_torch.algorithms.learners.actor_critic import (
    NETWORK_SETTINGS,
    ActorCritic,
    policy_horizon,
)
from dynpg_torch.algorithms.learners.contested import ContestedLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.exploration import Deviating
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import Stack, Table, make_policy
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.updates.greedy import rank_actions

_FEWEST_EPISODES, _MOST_EPISODES, _MOST_STEPS = 32, 2000, 20_000
_FEWEST_STEPS, _MOST_FIT_STEPS, _SAMPLES_A_STEP = 4, 48, 16
# A pass has a stage for each this many episodes' worth of the steps taken, plus the credit. So
# horizons up to 10 have a stage for each time step from the start.
_EPISODES_A_STAGE, _CREDIT = 1000, 100_000
# A table's earlier samples keep this weight at each new pass, as their future has changed.
_STALE = 0.7
# The mean of a move over all time steps counts as this many samples at each.
_BORROWED = 0.5
_IDLE_PASSES = 3
# Within a stage of several time steps, actions are all random until this many steps are taken,
# and ever more rarely after that.
_RANDOM_STEPS = 2000


class RolledIn(ContestedLearner):
    """A sample is an episode that rolls in, acts at random, then follows the frozen future.

    A stage fits Q to those returns and becomes greedy in it. Passes run backwards from the latest
    time step reached, and each rolls in with the last one's policy, so it can reach further.
    On a long horizon, neighbouring time steps share a stage until samples are plentiful.

    Without a `policy_horizon`, the future is the last stage's policy repeated, and each stage is a
    pass.

    Attributes:
        steps: The number of time steps with a policy of their own.
        time: The last time step that the next stage trains.
        width: How many time steps share a stage in this pass.
        reach: The latest time step at which an episode has acted.
        idle: The passes finished since progress was last made.
        tallies: For a table, each move's weighted count and total return [2, steps, S, A].
    """

    reads = ContestedLearner.reads | NETWORK_SETTINGS
    remembered = (*ContestedLearner.remembered, "time", "width", "reach", "idle")
    tallies: Tensor

    def __init__(self, problem: GymnasiumProblem, settings: Settings) -> None:
        super().__init__(problem, settings)
        horizon = policy_horizon(problem.horizon)
        self.steps, self.time, self.width, self.reach, self.idle = horizon or 1, 0, 1, -1, 0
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
            self._start_pass()
            return
        times = range(self.time - self.time % self.width, self.time + 1)
        # Part of what is left is kept for later passes, which roll in with a trained policy.
        stages = (self.time + 1 + self.steps) / self.width
        steps: float = max(self.round_steps, _FEWEST_EPISODES * self.longest)
        steps = min(steps, max(self.learning_budget / stages, _FEWEST_EPISODES * self.longest / 4))
        turns = times if self.actor.horizon else range(self.length)
        if len(bandit := self._sample(turns, generator, steps)):
            # Steps never reached take the latest policy that was trained.
            served = range(times.start, self.steps if self.time >= self.reach else times.stop)
            fit = self._fit_table if self.pair is None else self._fit_network
            fit(bandit, served, generator)
        self.stage, self.time = self.stage + 1, times.start - 1
        if self.time < 0 or self.learning_budget <= 0:
            self.idle += 1
            self.enter(generator, steps / 5)
            self._start_pass()

    def _start_pass(self) -> None:
        stages = max((self.env_steps + _CREDIT) // (_EPISODES_A_STAGE * self.length), 1)
        self.time, self.width = min(self.reach, self.steps - 1), math.ceil(self.steps / stages)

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
        """Each random action within `times`, as a one-step episode that pays its return."""
        chance = min(1, (_RANDOM_STEPS / (self.env_steps + 1)) ** 0.5)
        behaviour = Deviating(self.actor, self.ranks.own(generator), times, chance)
        parts = self.play(behaviour, generator, steps)
        own = parts[self.ranks.rank]
        episodes, turns = torch.tensor(behaviour.deviations, dtype=torch.int64).view(-1, 2).T
        marked = torch.zeros_like(own.last)
        marked[(own.t == 0).nonzero()[episodes, 0] + turns] = True
        visits = Visits.joined(parts)
        self.reach = max(self.reach, self.longest - 1)
        whole = ~visits.cut[visits.last][visits.episode]
        rows = (self.ranks.gather(marked) & whole).nonzero()[:, 0]
        discount = self.problem.discount
        tails = None if self.problem.horizon else self._values(visits)[visits.last]
        return visits.bandit(rows, visits.to_go(discount, tails)[rows])

    def _values(self, visits: Visits) -> Tensor:
        """The last stage's values [n], which carry returns past a time limit."""
        if self.pair is not None:
            return self.pair.values(visits).double()
        count, total = self.tallies[:, 0, visits.x]
        return (total / count).nan_to_num(-math.inf).amax(1).nan_to_num(neginf=0)

    def _fit_table(self, bandit: Visits, times: range, generator: torch.Generator) -> None:
        rows, moves = slice(times.start, times.stop), bandit.moves
        cells, returns = (bandit.x[moves], bandit.action[moves]), bandit.reward[moves]
        new = torch.zeros_like(self.tallies[:, 0])
        new[0].index_put_(cells, torch.ones_like(returns), accumulate=True)
        new[1].index_put_(cells, returns, accumulate=True)
        self.tallies[:, rows] = _STALE * self.tallies[:, rows] + new[:, None]
        count, total = self.tallies
        # The other time steps speak for a move with no samples, and chance breaks ties.
        pooled = total.sum(0) / count.sum(0)
        q = ((total + _BORROWED * pooled) / (count + _BORROWED)).nan_to_num(-math.inf)
        q += 1e-9 * returns.abs().max().clamp_min(1e-9) * torch.rand(q.shape, generator=generator)
        rank_actions(self.actor.network, q)
        self.gradient_steps += 1

    def _fit_network(self, bandit: Visits, times: range, generator: torch.Generator) -> None:
        assert self.pair is not None
        steps = min(max(len(bandit.moves) // _SAMPLES_A_STEP, _FEWEST_STEPS), _MOST_FIT_STEPS)
        descent = self.pair.descent(
            self.stage, steps if self.pair.copies_critic else _MOST_FIT_STEPS
        )
        self.pair.improve(bandit, bandit.reward, 0.0, 1, descent, generator)
        self.gradient_steps += 1 + descent.taken
        self.curves["gradient_norm"] = descent.gradient_norm
        if isinstance(stack := self.actor.network, Stack):
            for t in times:
                stack.at(t).load_state_dict(self.pair.actor.state_dict())
