"""Drawing a stage's samples on a simulator, with the future frozen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dynpg_torch.algorithms.learners.simulated import SimulatorLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.choices import (
    Choices,
    choices_for,
    usual_width,
)
from dynpg_torch.estimators.rollouts import Future, Shortcut, action_values
from dynpg_torch.evaluation.simulated import block_rows, episode_returns
from dynpg_torch.policies import Table
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import View, joined
from dynpg_torch.runtime.seeds import draw_seed, seeded

# A stage at full effort: its states, and the simulator steps that it may spend on each.
_ROWS, _CONTINUOUS_ROWS, _STEPS_A_ROW = 1 << 18, 1 << 15, 48
_SCOUTED_ACTIONS, _FINAL_ACTIONS = 16, 4
# A probe's length after and while scouting, in units of `width`.
PROBES = (1 / 8, 1 / 4)


@dataclass(frozen=True)
class Block:
    """States [n, ...] that are stepped together, the seed of that step's noise, and a shortcut."""

    state: Tensor
    seed: int
    shortcut: Shortcut | None = None


@dataclass(frozen=True)
class Samples:
    """This rank's states in a stage, their `actions` [K, n, ...] and sampled `q` [K, n]."""

    view: View
    actions: Tensor
    q: Tensor
    whole: bool


class StageSampler(SimulatorLearner):
    """Sizes a stage, picks its actions and samples their Q.

    Stages run at an `effort`, the share of a full stage's states: small while scouting for the
    states that a good policy visits, then 1.

    Attributes:
        live: The network being trained. Each stage starts from the last one's.
        width: For continuous actions, the size [m] of a move that matters.
    """

    def __init__(self, problem: Simulator, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.live = self.new_network()
        self.rows = settings.batch_size or (_ROWS if self.discrete else _CONTINUOUS_ROWS)
        self.width = usual_width(self.stepper.head)
        example = problem.reset(1, seeded(0))
        self.state_bytes, self.block = example.nbytes, block_rows(example)
        self.given_states = problem.sample_states(1, 0, seeded(0)) is not None

    def choices(self, scouting: bool, width: Tensor | None = None) -> Choices:
        """Scouting tries many actions. After it, the policy knows which few are worth trying."""
        head, width = self.stepper.head, (self.width if width is None else width).cpu()
        every = isinstance(self.live, Table) or head.n <= _FINAL_ACTIONS + 1
        few = _SCOUTED_ACTIONS if scouting else _FINAL_ACTIONS
        return choices_for(head, width, head.n if every else few, PROBES[scouting])

    def rows_at(self, effort: float) -> float:
        """The states of a stage. With fewer than the least, a fit is no quicker, only noisier."""
        return max(self.rows * effort, min(self.rows, 4096 if self.discrete else 16_384))

    def allowance(self, effort: float) -> float:
        """The simulator steps that a stage may spend. More states are free under a user's count."""
        return math.inf if self.settings.batch_size else _ROWS * _STEPS_A_ROW * effort

    def drawn_blocks(self, rows: int, t: int, generator: torch.Generator) -> list[Block]:
        """States from the problem's own `sample_states`."""
        sizes = [min(self.block, rows - start) for start in range(0, rows, self.block)]
        draw = self.problem.sample_states
        return [Block(draw(n, t, generator), draw_seed(generator)) for n in sizes]

    def _sample(
        self,
        blocks: Sequence[Block],
        t: int,
        future: Future,
        choices: Choices,
        guide: nn.Module,
        generator: torch.Generator,
    ) -> Samples:
        parts, generator = [], self.ranks.own(generator)
        with self.sampling():
            for block in blocks:
                view = self.stepper.look(block.state, t)
                actions = choices.candidates(guide, view, generator)
                q, whole = action_values(
                    self.stepper,
                    block.state,
                    actions,
                    t,
                    future,
                    block.seed,
                    generator,
                    block.shortcut,
                )
                parts.append((view, actions, q, whole))
        views, tried, values, wholes = zip(*parts, strict=True)
        return Samples(joined(views), torch.cat(tried, 1), torch.cat(values, 1), all(wholes))

    def _pooled(self, generator: torch.Generator, *columns: Tensor) -> list[Tensor]:
        """All ranks' rows in one shuffled order. Each rank then makes the same fit."""
        whole = [self.ranks.gather(column) for column in columns]
        order = torch.randperm(len(whole[0]), generator=generator)
        return [column.index_select(0, order) for column in whole]

    def _shuffled(
        self, samples: Samples, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """All ranks' observations [n, ...], actions [K, n, ...] and Q [K, n]."""
        columns = (samples.view.x, samples.actions.transpose(0, 1), samples.q.T)
        x, actions, q = self._pooled(generator, *columns)
        return x, actions.transpose(0, 1), q.T.contiguous()

    def compare(
        self, new: nn.Module, old: nn.Module, state: Tensor, length: int, seed: int
    ) -> tuple[Tensor, float]:
        """Run two networks from this rank's states with the same noise.

        Returns:
            The returns of `new` on all ranks, and its mean gain over `old` in standard errors.
        """
        with self.sampling():
            both = [
                episode_returns(self.stepper, network, state, length, seed, paired=True)
                for network in (new, old)
            ]
        returns, before = (self.ranks.gather(part) for part in both)
        std, mean = torch.std_mean(returns - before, correction=0)
        # A gain that is sure but tiny does not count, or noise-free problems would never stop.
        noise = float(std / len(returns) ** 0.5 + 1e-3 * returns.mean().abs())
        return returns, float(mean) / (noise + 1e-300)
