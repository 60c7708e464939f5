"""One stage on a simulator: fitting the policy, and DynAC's critic, to its samples."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dynpg_torch.algorithms.learners.base import Objective
from dynpg_torch.algorithms.learners.simulated import HIDDEN
from dynpg_torch.algorithms.learners.stage_samples import PROBES, Block, Samples, StageSampler
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.choices import (
    ContinuousChoices,
    Leaps,
    usual_width,
)
from dynpg_torch.estimators.rollouts import Future, roll_out
from dynpg_torch.policies import DiscreteActions, Network, make_policy
from dynpg_torch.policies.build import mlp_network
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import View, outputs_of
from dynpg_torch.updates.batch import Batch, objective
from dynpg_torch.updates.descent import Descent, trainable
from dynpg_torch.updates.leaps import leap_targets
from dynpg_torch.updates.logits import fit_logits
from dynpg_torch.updates.means import fit_means, regress_means

_FIT_STEPS, _FIT_BATCH, _RATE = 320, 2048, 0.015
_ROUNDS, _FEWEST_TO_REPEAT = 8, 256
# In units of `width`: the longest step, a move so long that the stage is tried again, and one so
# long that the width is doubled too.
_TRUST, _AGAIN, _FAR = 2.0, 0.25, 0.75
_HELD, _DEAR = 2048, 8
# Leaps are tried only if the budget would pay for this many stages at each time step to come.
_SPARE = 50
SURE = 2.0


class SampledStages(StageSampler):
    """The base of sampled DynPG, DynNPG and DynAC. A chunk is one stage.

    Attributes:
        cost: Simulator steps a state in the last stage.
        reach: The widest spread [m] of the policy's continuous actions since `narrow`.
    """

    reads = frozenset({"batch_size", "steps", "lr", "hidden", "activation"})
    remembered: tuple[str, ...] = ("cost", "width", "reach")

    def __init__(self, problem: Simulator, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.critic, self.cost = self.new_critic(), 0.0
        head = self.stepper.head
        self.widest, self.reach = usual_width(head, math.inf), torch.zeros(head.n)
        self.held: tuple[int, Tensor, Tensor, Tensor] | None = None

    def train_stage(
        self,
        blocks: Sequence[Block],
        t: int,
        future: Future,
        guide: nn.Module,
        wide: bool,
        pace: float,
        generator: torch.Generator,
        *,
        leaps: bool,
    ) -> tuple[Samples, bool]:
        """Fit `live` to Q in `blocks`, for the actions that `guide` suggests.

        Args:
            blocks: This rank's states.
            t: The time step.
            future: What follows.
            guide: The best network so far for this time step.
            wide: Whether to try many actions.
            pace: Multiplies the number of gradient steps.
            generator: The stream that all ranks share.
            leaps: Whether to try far-off continuous actions too.

        Returns:
            The samples, and whether the action made any difference.
        """
        if self.discrete:
            choices, start = self.choices(wide), self.problem.action_space.start
            samples = self._sample(blocks, t, future, choices, guide, generator)
            x, actions, q, descent = self._prepared(samples, t, pace, generator)
            mattered = fit_logits(self.live, x, actions - start, q, descent)
            self._record(descent, x, mattered)
            return samples, mattered
        samples = self._climb(blocks, t, future, guide, wide, pace, generator)
        spare = self.budget >= _SPARE * (t + 1) * self.cost * samples.q.shape[1] * self.ranks.size
        if leaps and spare and self._leap(blocks, t, future, samples, pace, generator):
            samples = self._climb(blocks, t, future, self.live, wide, pace, generator)
        return samples, True

    def _climb(
        self,
        blocks: Sequence[Block],
        t: int,
        future: Future,
        guide: nn.Module,
        wide: bool,
        pace: float,
        generator: torch.Generator,
    ) -> Samples:
        """Take Newton steps from `guide`'s continuous actions while they move far."""
        last_move, probe = math.inf, PROBES[wide]
        for _ in range(_ROUNDS):
            choices = self.choices(wide)
            assert isinstance(self.live, Network) and isinstance(choices, ContinuousChoices)
            samples = self._sample(blocks, t, future, choices, guide, generator)
            x, actions, q, descent = self._prepared(samples, t, pace, generator)
            actions = actions.reshape(*q.shape, -1)
            moved = fit_means(
                self.live, choices.head, x, actions, q, choices.spread, descent, _TRUST / probe
            )
            self._record(descent, x, True)
            varied = actions[0].std(0, correction=0).float()
            self.reach = self.reach.maximum(varied)
            far, closing = moved * probe >= _FAR, _AGAIN <= moved * probe < 0.8 * last_move
            if not (far or closing) or len(x) < _FEWEST_TO_REPEAT:
                # A width that one stage needed may throw the next out of the states it knows.
                least = self.width.minimum(usual_width(choices.head)).maximum(self.width / 2)
                self.width = varied.clamp(least, self.width)
                break
            # The best actions lie beyond the probes: look again from here.
            guide, last_move = self.live, math.inf if far else moved * probe
            if far:
                self.width = (2 * self.width).minimum(self.widest)
            if self.budget < self.cost * len(x) * 2 * (t + 1):
                break
        return samples

    def _leap(
        self,
        blocks: Sequence[Block],
        t: int,
        future: Future,
        climbed: Samples,
        pace: float,
        generator: torch.Generator,
    ) -> bool:
        """Try far-off continuous actions, and move `live` to them if they are better."""
        near = self.choices(True)
        assert isinstance(self.live, Network) and isinstance(near, ContinuousChoices)
        seen = self.ranks.gather(climbed.actions[0]).reshape(-1, near.head.n)
        samples = self._sample(
            blocks, t, future, Leaps(near, seen, generator), self.live, generator
        )
        x, actions, q = self._shuffled(samples, generator)
        judge = mlp_network(self.stepper.observations, len(q), HIDDEN, "silu", 0, None, 0)
        descent = self._descent(len(x), pace)
        targets = leap_targets(judge, x, actions.reshape(*q.shape, -1), q, descent)
        if targets is not None:
            whiten = (1 / near.spread).diag()
            regress_means(self.live, near.head, x, targets, whiten, near.spread, descent)
            # Later roll-ins and probes must range as far as the policy does.
            varied = targets.std(0).to(self.width)
            self.width = self.width.maximum(varied).minimum(self.widest)
        self.gradient_steps += descent.taken
        return targets is not None

    def _prepared(
        self, samples: Samples, t: int, pace: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor, Descent]:
        """The samples `_shuffled`, and the size of a fit to them. Notes their cost."""
        x, actions, q = self._shuffled(samples, generator)
        self.cost = self.ranks.total(self.stepper.steps) / len(x)
        self.held = (t, x[:_HELD].clone(), actions[:, :_HELD].clone(), q[:, :_HELD].clone())
        descent = self._descent(len(x), pace)
        descent.search = self.worth_searching() and not self.settings.options() & {"lr", "steps"}
        return x, actions, q, descent

    def worth_searching(self) -> bool:
        """Whether the last samples cost enough to deserve several fits."""
        return self.cost >= _DEAR

    def narrow(self) -> None:
        """Shrink `width` towards the spread of the policy's own actions."""
        self.width = self.reach.clamp(self.width / 3, self.width)
        self.reach = torch.zeros_like(self.reach)

    def _descent(self, rows: int, pace: float) -> Descent:
        batch = min(max(rows // 32, 256), _FIT_BATCH)
        steps = _FIT_STEPS * min(max(rows / self.rows, 1 / 64), 1) ** 0.3 * pace
        steps = self.settings.at_stage("steps", self.stage) or max(steps, rows / batch)
        return Descent(math.ceil(steps), batch, self.settings.at_stage("lr", self.stage) or _RATE)

    def _record(self, descent: Descent, x: Tensor, mattered: bool) -> None:
        self.gradient_steps += descent.taken or mattered
        outputs = outputs_of(self.live, View(x[:1024], None))
        self.curves["entropy"] = float(self.stepper.head.entropy(outputs).mean())
        if descent.taken:
            self.curves["gradient_norm"] = descent.gradient_norm

    def train_critic(
        self,
        blocks: Sequence[Block],
        t: int,
        future: Future,
        pace: float,
        generator: torch.Generator,
    ) -> None:
        """Fit the critic to the returns of `future` from the states in `blocks`."""
        assert self.critic is not None
        own, seen, returns = self.ranks.own(generator), [], []
        with self.sampling():
            for block in blocks:
                running = torch.ones(1, len(block.state), dtype=torch.bool)
                seen.append(self.stepper.look(block.state, t).x)
                returns.append(
                    roll_out(self.stepper, block.state[None], running, t, future, own)[0]
                )
        x, targets = self._pooled(generator, torch.cat(seen), torch.cat(returns, 1)[0])
        self.critic.fit(x, targets, self._descent(len(x), pace))

    def stage_objective(self) -> Objective | None:
        """The policy-gradient loss on some of the last stage's samples."""
        if self.held is None:
            return None
        policy, head = make_policy(self.problem, self.live), self.stepper.head
        t, (x, actions, q) = self.held[0], (part.to(policy.device) for part in self.held[1:])
        q = q - q.mean(0)
        if isinstance(head, DiscreteActions):
            untried = q.new_full((len(x), head.n), -math.inf)
            batch = Batch(x, untried.scatter(1, actions.T - head.start, q.T), t)
        else:
            raw = head.to_raw(actions.reshape(q.numel(), -1))
            batch = Batch(torch.cat([x] * len(q)), q.flatten(), t, actions=raw)
        return lambda: -objective(policy, batch), trainable(policy)
