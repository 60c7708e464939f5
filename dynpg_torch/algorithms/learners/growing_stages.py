"""Sampled DynPG and DynAC with a discount alone: stages that look further and further ahead."""

import math
from itertools import islice

import torch
from torch import nn

from dynpg_torch.algorithms.learners.sampled_stages import SURE, SampledStages
from dynpg_torch.algorithms.learners.stage_samples import Block, Samples
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.rollin import roll_in
from dynpg_torch.estimators.rollouts import Future
from dynpg_torch.policies import Stack, make_policy
from dynpg_torch.policies.stack import frozen_copy
from dynpg_torch.problems.problem import episode_length
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import outputs_of
from dynpg_torch.runtime.seeds import draw_seed

# The look-ahead stops growing where the discount falls below this.
_NEGLIGIBLE = 0.01
_GROWTH = 1.6
_SCOUT_EFFORT, _FINAL_EFFORTS = 1 / 8, (1 / 4, 1 / 2, 1.0, 2.0)
# Left to itself, DynPG may add these stages. It ends once one gains under this share of the value.
_EXTRA_EFFORTS, _SETTLED = (2.0,) * 4, 0.0025
# A critic is advanced in long strides while scouting, and then in short ones, which are less noisy.
_CRITIC_STRIDES, _FINAL_STRIDE = 12, 2
_CRITIC_EFFORTS = (1 / 8,) * 5 + (1 / 4,) * 3 + (1 / 2,) * 2 + (1.0,) * 2
_SCOUT_BUDGET, _EXTRA_SCOUTS = 0.4, 60
_CHECK_EVERY, _JUDGED = 4, 512
_WIDE_DEPTH, _SHALLOW_STAGES, _FEWEST = 24, 4, 8192
_VISITS_A_PATH, _LONGEST_PATH = 32, 256


class GrowingStages(SampledStages):
    """Scouting stages until the look-ahead is long and progress ends, then a few large ones.

    A stage's policy is frozen for several steps of the future, more as the stages go on, so the
    number of stages grows only with the logarithm of 1 / (1 - discount). DynAC's critic is
    advanced by as many steps instead.

    Attributes:
        best: The network that did best at a check.
        finals: Large stages finished, or -1 while scouting.
        level: The size of the value at the last check.
    """

    reads = SampledStages.reads | {"critic", "stages"}
    remembered = (*SampledStages.remembered, "finals", "level")

    def __init__(self, problem: Simulator, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.policy = make_policy(problem, self.live)
        self.best = frozen_copy(self.live)
        if self.critic is None:
            self.stack = make_policy(problem, Stack([frozen_copy(self.live)]))
        self.depth = episode_length(problem, _NEGLIGIBLE)
        self.efforts: tuple[float, ...] = _FINAL_EFFORTS if self.critic is None else _CRITIC_EFFORTS
        self.free = settings.stages is None and settings.max_env_steps is None
        self.settles = self.free and self.critic is None and self.discrete
        self.efforts += _EXTRA_EFFORTS * self.settles
        self.scouts, self.level = 1, 0.0
        while sum(map(self._hold, range(self.scouts))) < self.depth:
            self.scouts += 1
        self.finals = -1
        if settings.stages:
            self.scouts = settings.stages - min(len(self.efforts), settings.stages // 2)
        self.stages = settings.stages

    @property
    def fraction(self) -> float:
        """Scouting counts as the first quarter."""
        polished = sum(self.efforts[: max(self.finals, 0)]) / sum(self.efforts)
        return 0.25 * min(self.stage / self.scouts, 1) + 0.75 * polished

    @property
    def _wide(self) -> bool:
        """Whether to try many actions. With long rollouts, more states are worth more."""
        return self.critic is not None or sum(map(self._hold, range(self.stage))) <= _WIDE_DEPTH

    def _hold(self, stage: int) -> int:
        """For how many steps a stage's policy acts in the future of the stages after it."""
        most = math.ceil(self.depth / (3 if self.critic is None else _CRITIC_STRIDES))
        return min(math.ceil(_GROWTH ** min(stage - 1, 60)), most)

    @property
    def _stride(self) -> int:
        """The steps by which this stage advances the critic."""
        return self._hold(self.stage) if self.finals < 0 else _FINAL_STRIDE

    def _future(self) -> Future:
        if self.stack is None:
            return Future((), self.critic if self.stage else None)
        frozen = self._frozen.networks
        steps = (frozen[k] for k in reversed(range(self.stage)) for _ in range(self._hold(k)))
        return Future(list(islice(steps, self.depth)))

    @property
    def _frozen(self) -> Stack:
        assert self.stack is not None and isinstance(self.stack.network, Stack)
        return self.stack.network

    def train_chunk(self, generator: torch.Generator) -> None:
        """Train one stage."""
        scouting, future = self.finals < 0, self._future()
        blocks = self._blocks(self._rows(future), scouting, self.ranks.own(generator))
        stride = self._stride
        pace = 1 + 1 / (1 + self.stage)
        before = frozen_copy(self.live)
        samples, _ = self.train_stage(
            blocks, 0, future, self.live, self._wide, pace, generator, leaps=scouting
        )
        self.cost /= len(samples.q)
        if self.stack is not None:
            self._frozen.push(self.live)
        self.stage += 1
        self.finals += not scouting
        self.done = self.finals == len(self.efforts) or self.stage == self.settings.stages
        if self.settles and self.finals > 1:
            self.curves["gain"] = gain = self._gain(before, samples)
            self.done |= gain <= _SETTLED * self.level * (1 - self.problem.discount)
        if self.critic is not None and not self.done:
            ahead = Future([self.live] * stride, future.critic)
            self.train_critic(blocks, 0, ahead, pace, generator)
        ripe = self.stage >= self.scouts
        improving = False
        if self.done or (scouting and (self.stage - self.scouts) % _CHECK_EVERY == 0):
            improving = self._check(blocks[0], generator)
            if scouting and ripe and not (improving and self._may_scout()):
                left = (self.settings.stages or math.inf) - self.stage
                self.finals = max(len(self.efforts) - left, 0)  # type: ignore[assignment]

    def _may_scout(self) -> bool:
        return self.free and self.stage < self.scouts + _EXTRA_SCOUTS

    def _gain(self, before: nn.Module, samples: Samples) -> float:
        """What `live` gains on `before` in a step, by its own fit to the samples."""
        logits = outputs_of(self.live, samples.view).double()
        old = outputs_of(before, samples.view).argmax(1, keepdim=True)
        tried = logits.T.gather(0, samples.actions - self.problem.action_space.start)
        tried -= tried.mean(0)
        lead = logits.amax(1) - logits.gather(1, old)[:, 0]
        sums = torch.stack([lead.mean(), (tried * samples.q).sum(), tried.square().sum()])
        gain, product, square = self.ranks.sum(sums).tolist()
        return gain / self.ranks.size * abs(product) / (square + 1e-300)

    def _rows(self, future: Future) -> int:
        scouting = self.finals < 0
        effort = _SCOUT_EFFORT if scouting else self.efforts[self.finals]
        if scouting:
            # Scouts leave a fixed share of the whole budget to the large stages.
            reserve = (1 - _SCOUT_BUDGET) * (self.settings.max_env_steps or 0)
            budget = (self.budget - reserve) / (max(self.scouts - self.stage, 0) + 1)
        else:
            budget = 0.9 * self.budget * effort / sum(self.efforts[self.finals :])
        depth = min((_GROWTH if scouting else 1.1) * self.cost + 1, 1 + len(future.networks))
        cost = self.choices(self._wide).count * depth
        extra = 0 if self.given_states else self._path_length() / _VISITS_A_PATH + 1
        extra += 0 if self.critic is None else self._stride
        effort /= 4 if self.stage < _SHALLOW_STAGES else 1
        rows = min(
            self.rows_at(effort),
            max(2 * self.allowance(effort) / (cost + extra), _FEWEST),
            budget / (cost + extra),
        )
        return self.share(max(rows, 2))

    def _path_length(self) -> int:
        return min(max(self.depth // 4, 8), _LONGEST_PATH)

    def _blocks(self, rows: int, scouting: bool, generator: torch.Generator) -> list[Block]:
        """States from some times along each of a few paths."""
        length = self._path_length()
        visits = min(length, _VISITS_A_PATH, rows)
        times = set(torch.randperm(length, generator=generator)[:visits].tolist())
        # Without the wild paths, a poor policy would hide the states that show it is poor.
        wild = max(0.6**self.stage, 0.02) * self.discrete
        with self.sampling():
            if self.given_states:
                return self.drawn_blocks(rows, 0, generator)
            paths = roll_in(
                self.stepper,
                self.choices(scouting),
                (lambda t: self.live) if self.stage else None,
                wild,
                rows // visits,
                draw_seed(generator),
            )
            states = [state for t, state in enumerate(islice(paths, max(times) + 1)) if t in times]
        pool = torch.cat(states)[torch.randperm(rows // visits * visits, generator=generator)]
        return [Block(part, draw_seed(generator)) for part in pool.split(self.block)]

    def _check(self, block: Block, generator: torch.Generator) -> bool:
        """Compare with the best network so far, from the start and from the stage's states."""
        self.narrow()
        affordable = self.budget / (4 * self.depth) * (0.9 if self.done else 0.02)
        if affordable < 8 * self.ranks.size:
            return False
        own, n = self.ranks.own(generator), self.share(min(_JUDGED, affordable))
        state = torch.cat([self.problem.reset(n, own), block.state[:n]])
        returns, gain = self.compare(self.live, self.best, state, self.depth, draw_seed(own))
        self.level = abs(float(returns.mean()))
        if gain >= -SURE:
            self.best = frozen_copy(self.live)
        elif self.done:
            self.live.load_state_dict(self.best.state_dict())
            return False
        self.curves["value"] = float(returns[:n].mean())
        return gain > SURE
