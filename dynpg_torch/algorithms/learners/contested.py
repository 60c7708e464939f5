"""Learners that try each new policy in the environment, and hand over the best."""

import copy

import torch

from dynpg_torch.algorithms.learners.contest import Contest, Entry
from dynpg_torch.algorithms.learners.episodic import EPISODES_FOR_TARGET, EpisodicLearner
from dynpg_torch.estimators.acting import following
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import Policy

# The end of a budget goes to telling the best policies apart: this share, or up to twice as much
# if that is what two episodes need.
_FINAL_SHARE = 0.1
_EPISODES_FOR_RECORD = 3
# A gain counts as progress above this share of all that has been gained.
_WORTHWHILE = 0.01


class ContestedLearner(EpisodicLearner):
    """`policy` is the contest's leader, whatever has become of the policy in training.

    Attributes:
        actor: The policy in training.
        contest: The policies tried so far.
        record: The number, mean return and standard error of the last leader that made progress.
        floor: The lowest mean return of a leader.
    """

    remembered = (*EpisodicLearner.remembered, "contest", "record", "floor")

    def begin(self, actor: Policy) -> None:
        """Start the contest, with `actor` as the policy to train."""
        self.actor, self.policy = actor, copy.deepcopy(actor).requires_grad_(False)
        self.contest = Contest()
        self.record: list[float] = []
        self.floor = float("inf")

    @property
    def learning_budget(self) -> float:
        """The steps left before the end of the budget, which goes to the contest."""
        share = _FINAL_SHARE * (self.settings.max_env_steps or 0)
        return self.budget - max(share, min(2 * share, 2 * self.length))

    def learn(self, generator: torch.Generator) -> None:
        """Improve `actor`, and now and then `enter` it."""
        raise NotImplementedError

    def remember(self, visits: Visits, generator: torch.Generator) -> None:
        """Take note of episodes that were played for the contest."""

    def enter(self, generator: torch.Generator, steps: float) -> None:
        """Enter `actor` in the contest, with greedy episodes of about `steps` steps in all."""
        if self.budget <= 0:
            return
        trials = Visits.joined(self.play(following(self.actor), generator, steps))
        self.remember(trials, generator)
        returns, plain = self.returns(trials)
        if len(returns):
            self.contest.enter(self.actor.state_dict(), returns, plain)
            self.curves["latest_return"] = float(plain.mean())

    def train_round(self, generator: torch.Generator) -> None:
        """Learn, unless it is time to settle the contest; then test a contender again."""
        contest = self.contest
        final = self.learning_budget <= 0
        promising = [entry for entry in contest.entries if self._promising(entry)]
        settling = bool(promising) or (final and bool(contest.entries))
        if not settling:
            self.learn(generator)
        if not contest.entries:
            self.policy.load_state_dict(self.actor.state_dict())
            return
        contender = promising[-1] if promising else contest.contender
        doubtful = contender is not contest.leader or contender.count < _EPISODES_FOR_RECORD
        if self.budget > 0 and (settling or (doubtful and self.round_steps > 2 * self.longest)):
            self._retest(contender, generator)
        self._crown(contest.leader)

    def _promising(self, entry: Entry) -> bool:
        target = self.settings.target_return
        return target is not None and entry.plain >= target and entry.count < EPISODES_FOR_TARGET

    def _retest(self, entry: Entry, generator: torch.Generator) -> None:
        self.policy.load_state_dict(entry.weights)
        visits = Visits.joined(self.play(following(self.policy), generator, self.round_steps / 5))
        entry.record(*self.returns(visits))
        self.remember(visits, generator)

    def _crown(self, leader: Entry) -> None:
        self.policy.load_state_dict(leader.weights)
        self.curves |= {"value": leader.mean, "return": leader.plain}
        error, target = self.contest.error(leader), self.settings.target_return
        self.floor = min(self.floor, leader.mean)
        if target is not None and leader.count >= EPISODES_FOR_TARGET:
            scale = abs(leader.plain / leader.mean) if leader.mean else 1.0
            self.done = leader.plain - scale * error >= target
        if leader.count < _EPISODES_FOR_RECORD:
            return
        number, mean, old_error = self.record or (-1, -float("inf"), 0.0)
        margin = max(min(error, old_error), _WORTHWHILE * (leader.mean - self.floor))
        gained = leader.number != number and leader.mean - mean > margin
        if gained:
            self.progressed = self.env_steps
        if gained or leader.number == number:
            self.record = [leader.number, leader.mean, error]
