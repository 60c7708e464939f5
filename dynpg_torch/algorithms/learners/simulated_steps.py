"""Gradient, natural and mirror steps on a simulator, each from a fresh batch of single actions."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dynpg_torch.algorithms.learners.base import Objective
from dynpg_torch.algorithms.learners.mirror_rules import divergence_of, update_of
from dynpg_torch.algorithms.learners.simulated import SimulatorLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.policies import Network, Table, make_policy
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.updates.batch import Batch, objective
from dynpg_torch.updates.descent import Descent, trainable
from dynpg_torch.updates.gradient import Optimisation
from dynpg_torch.updates.mirror import Homotopy, mirror_fit, mirror_step
from dynpg_torch.updates.natural import SAFE_KL, natural_step

_NETWORK_RATE, _TABLE_RATE, _KL = 0.02, 0.2, 0.04
_MIRROR_GROWTH, _FIT_STEPS, _FIT_BATCH = 10, 32, 1024


class SimulatedSteps(SimulatorLearner):
    """The base of the learners that step a policy, rather than fit it.

    By default Q is standardised, and the step falls to 0 over the run or the stage. With the
    paper preset or the user's optimiser, Q is used as it is.

    Attributes:
        live: The policy being trained.
        advantages: For the mirror step, which needs Q for all actions, a regression on them.
        reward_bound: The largest reward in the first batch that had any. It stands in for the
            theorems' bound, which a simulator does not state.
    """

    reads = frozenset(
        {"update", "lr", "steps", "batch_size", "optimizer", "scheduler", "divergence"}
        | {"hidden", "activation"}
    )
    remembered: tuple[str, ...] = ("optimizer_state", "reward_bound")

    def __init__(self, problem: Simulator, settings: Settings, horizon: int | None) -> None:
        super().__init__(problem, settings)
        self.update, self.divergence = update_of(settings), divergence_of(settings)
        Optimisation.check(self.update, settings.lr, settings.optimizer, settings.scheduler)
        if self.update == "mirror" and not self.discrete:
            raise ValueError(
                "The mirror step needs Discrete actions: use natural or gradient steps."
            )
        self.live = make_policy(problem, self.new_network(horizon=horizon))
        self.advantages = self.new_network("mlp", horizon) if self.update == "mirror" else None
        self.optimizer_state: list[Any] = []
        self.reward_bound = 0.0
        self.held: Batch | None = None

    def paper_rate(self) -> float:
        """The theorem's step size for rewards of at most 1."""
        raise NotImplementedError

    def note_rewards(self, rewards: Tensor) -> None:
        """Set `reward_bound`, once."""
        if not self.reward_bound:
            self.reward_bound = float(self.ranks.gather(rewards.abs().max()[None]).max())

    def fit_scalers(self, x: Tensor) -> None:
        """Fit the input scaling to packed observations."""
        for network in (self.live.network, self.advantages):
            if isinstance(network, Network):
                network.fit_scaler(x)

    def pooled(self, batch: Batch) -> Batch:
        """All ranks' rows, on the policy's device."""
        columns = {name: part for name, part in vars(batch).items() if isinstance(part, Tensor)}
        device = self.live.device
        return replace(batch, **{k: self.ranks.gather(v).to(device) for k, v in columns.items()})

    def take_step(self, batch: Batch, progress: float, generator: torch.Generator) -> None:
        """Update `live` on a pooled batch, `progress` of the way from 0 to 1."""
        settings, policy, entropy = self.settings, self.live, self.settings.entropy or 0.0
        lr = settings.at_stage("lr", self.stage)
        if settings.paper:
            lr = lr or self.paper_rate() / (self.reward_bound or 1)
        elif not settings.optimizer:
            spread = float(batch.q.std(correction=0)) or 1.0
            batch, entropy = replace(batch, q=batch.q / spread), entropy / spread
        self.held = batch
        if self.update == "gradient":
            self.curves["gradient_norm"] = self._gradient_step(batch, lr, entropy, progress)
        elif self.update == "natural":
            most = SAFE_KL if lr else _KL * (1 - progress)
            self.curves["gradient_norm"] = natural_step(
                policy, batch, lr or math.inf, most, entropy
            )
        else:
            self._mirror_step(batch, lr, progress, generator)
        self.step += 1
        self.gradient_steps += 1

    def _gradient_step(
        self, batch: Batch, lr: float | None, entropy: float, progress: float
    ) -> float:
        settings, policy = self.settings, self.live
        default = not (settings.paper or settings.optimizer)
        lr = lr or (_TABLE_RATE if isinstance(policy.network, Table) else _NETWORK_RATE)
        optimizer = (lambda p: torch.optim.Adam(p, lr)) if default else settings.optimizer
        optimisation = Optimisation(
            trainable(policy), lr, optimizer, settings.scheduler, self.optimizer_state
        )
        if default and not settings.scheduler:
            optimisation.parts[0].param_groups[0]["lr"] = lr * (1 - progress)
        with torch.enable_grad():
            norm = optimisation.descend(-objective(policy, batch, entropy))
        self.optimizer_state = optimisation.state()
        return norm

    def _mirror_step(
        self, batch: Batch, lr: float | None, progress: float, generator: torch.Generator
    ) -> None:
        network, settings = self.advantages, self.settings
        assert isinstance(network, Network) and batch.actions is not None
        order = torch.randperm(len(batch.x), generator=generator).to(batch.x.device)
        inputs, spread = network.inputs(batch.x, batch.t), float(batch.q.std(correction=0)) or 1.0
        actions, targets = batch.actions[order, None], (batch.q[order, None] / spread).float()
        Descent(_FIT_STEPS, _FIT_BATCH, _NETWORK_RATE / 2).run(
            network.body,
            inputs[order],
            lambda outputs, rows: (
                (outputs.gather(1, actions[rows]) - targets[rows]).square().mean()
            ),
        )
        tau = float(settings.algorithm == "HPMD") if settings.tau is None else settings.tau
        if settings.paper and settings.algorithm == "HPMD":
            step, keep = Homotopy(lr or 1.0, self.problem.discount, 0.5, tau).at(self.step)
        else:
            size = lr if settings.paper and lr else (lr or 1.0) * _MIRROR_GROWTH**progress
            keep = 1 / (1 + tau * (1 - progress) / (self.step + 10))
            step = size * keep
        with torch.no_grad():
            logits = batch.outputs(self.live)
            q = (network.body(inputs) * spread).masked_fill(logits == -math.inf, -math.inf)
        target = mirror_step(logits, q, self.divergence, step, keep)
        mirror_fit(
            self.live, Batch(batch.x, q, batch.t, batch.weights), target, _FIT_STEPS, generator
        )

    def report(self) -> dict[str, float]:
        """The last batch's curves."""
        if self.held is None:
            return self.curves
        with torch.no_grad():
            entropy = self.live.actions.entropy(self.held.outputs(self.live)).mean()
        return {**self.curves, "entropy": float(entropy)}

    def stage_objective(self) -> Objective | None:
        """The policy-gradient loss on the last batch."""
        if (batch := self.held) is None:
            return None
        return (lambda: -objective(self.live, batch), trainable(self.live))
