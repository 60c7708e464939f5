"""A Lightning callback that measures gradient domination while a module trains."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from dynpg_torch.diagnostics.estimate import estimate_gradient_domination
from dynpg_torch.diagnostics.isolation import Journal, untouched
from dynpg_torch.diagnostics.metrics import (
    ConvergenceRate,
    DominationFit,
    LocalSmoothness,
)
from dynpg_torch.diagnostics.objective import Params, assign, flat_gradient, flatten, trainable
from dynpg_torch.diagnostics.observations import fit_along_path, noise_constants
from dynpg_torch.diagnostics.picture import draw_fit
from dynpg_torch.diagnostics.power_law import FEWEST_POINTS
from dynpg_torch.diagnostics.replay import NoLoss, Replay
from dynpg_torch.diagnostics.result import GradientDomination
from dynpg_torch.runtime.seeds import own_global_rng

_FIRST_REPORT = 32  # measurements; later reports come ever more rarely, as they cost more


class _Sample(NamedTuple):
    x: Tensor
    loss: Tensor
    gradient: Tensor


class GradientDominationMonitor(Callback):
    """Logs gradient domination, smoothness, noise and the convergence rate under ``domination/``.

    It works on any LightningModule and leaves training unchanged, bit for bit. A measurement
    costs three extra gradients: two minibatches at one point, so that their noise cancels, and
    one of them again at a second point. Full-batch training has no noise, so its own gradients
    are read too, ten times as often. For this library's algorithms it keeps each stage apart.

    Args:
        every_n_steps: Training steps between measurements.
        level: The loss at the minimum, or None to fit it.
        probe_stages: Run `estimate_gradient_domination` on each stage's loss, instead of fitting
            the training path. That takes hundreds of gradients a stage.

    Attributes:
        estimates: The latest fit for each stage; an ordinary module has only stage 0.
    """

    def __init__(
        self, every_n_steps: int = 200, level: float | None = None, probe_stages: bool = False
    ) -> None:
        if not isinstance(every_n_steps, int) or every_n_steps < 1:
            raise ValueError(f"every_n_steps must be a whole number from 1, got {every_n_steps}.")
        self.every_n_steps, self.level, self.probe_stages = every_n_steps, level, probe_stages
        self.estimates: dict[int, GradientDomination] = {}
        # Every rank records the same averages, so there is nothing to gather.
        self._fit = DominationFit(level, sync_on_compute=False)
        self._rate = ConvergenceRate(level, sync_on_compute=False)
        self._smoothness = LocalSmoothness(sync_on_compute=False)
        self._replay: Replay | None = None
        self._held: _Sample | None = None
        self._next_report = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start afresh."""
        self._is_staged = hasattr(pl_module, "stage_objective")
        if self.probe_stages and not self._is_staged:
            raise ValueError(
                "probe_stages needs one of this library's algorithms. For another module, call "
                "estimate_gradient_domination on its loss."
            )
        self._trainer, self._failure = trainer, ""
        self.estimates.clear()
        self._due, self._is_exact, self._reads_step = 0, False, False
        self._begin(None if self._is_staged else 0, 0)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Measure, if it is time to."""
        if self._is_staged:
            self._watch_stage(pl_module)
            return
        taken = trainer.fit_loop.total_batch_idx
        self._reads_step = self._is_exact and taken % math.ceil(self.every_n_steps / 10) == 0
        if not self._failure and (self._held is not None or taken >= self._due):
            self._step, self._reads_step = trainer.global_step, False
            try:
                self._watch_batch(pl_module, batch, batch_idx, taken)
            except NoLoss:
                self._held = None
            except Exception as error:  # a diagnostic must not end the user's run
                self._failure = f"training_step cannot be replayed on a copy: {error!r}"
                rank_zero_warn(f"GradientDominationMonitor is off, as {self._failure}")
            if taken >= self._next_report:
                self._next_report = taken * 3 // 2
                self._report()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Keep the loss of a step whose gradient will be read."""
        if self._reads_step:
            self._loss = loss.detach().clone()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Read the training gradient, if it is known to be exact."""
        if self._reads_step:
            self._step, self._reads_step = trainer.global_step, False
            norms = [p.grad.norm() for p in pl_module.parameters() if p.grad is not None]
            self._fit.update(self._loss, torch.stack(norms))
            self._rate.update(trainer.fit_loop.total_batch_idx, self._loss)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the last stage, and let go of the module."""
        self._report()
        self._replay = self._held = None
        del self._trainer

    def _begin(self, stage: int | None, first_step: int) -> None:
        self._stage, self._first_step, self._step = stage, first_step, first_step
        self._next_report = first_step + _FIRST_REPORT * self.every_n_steps
        self._held, self._count = None, 0
        for metric in (self._fit, self._rate, self._smoothness):
            metric.to(self._trainer.strategy.root_device).reset()

    def _watch_batch(self, module: LightningModule, batch: Any, index: int, taken: int) -> None:
        """Evaluate this batch here, then the next batch both here and one step on."""
        if self._replay is None or not self._replay.copies(module):
            self._replay = Replay(self._trainer, module)
        seed = taken * self._trainer.world_size + self._trainer.global_rank
        loss_fn = partial(self._replay.loss, batch, index, seed)
        here = self._averaged(_evaluate(loss_fn, module, seed))
        first, self._held = self._held, None
        if first is None or first.x.shape != here.x.shape:
            self._held, self._due = here, taken + self.every_n_steps
            return
        second = self._averaged(_evaluate(loss_fn, module, seed, first.x))
        self._smoothness.update(here.x - second.x, here.gradient - second.gradient)
        # Two batches of one epoch are drawn without replacement; across epochs they are not.
        batches = self._trainer.num_training_batches
        self._record(first, second, taken, batches if index and batches > 1 else math.inf)
        self._is_exact = (
            (self._is_exact or self._count == 1)
            and first.loss.equal(second.loss)
            and first.gradient.equal(second.gradient)
            and self._step_is_plain(module)
        )

    def _step_is_plain(self, module: LightningModule) -> bool:
        """Whether backward sees the whole loss, unscaled, and starts from a zero gradient."""
        trainer = self._trainer
        is_whole = trainer.world_size == trainer.accumulate_grad_batches == 1
        return is_whole and module.automatic_optimization and trainer.scaler is None

    def _averaged(self, sample: _Sample) -> _Sample:
        """The mean over the ranks, which is what the optimiser would step on."""
        if self._trainer.world_size == 1:
            return sample
        loss, gradient = map(self._trainer.strategy.reduce, sample[1:])
        return _Sample(sample.x, loss, gradient)

    def _watch_stage(self, module: Any) -> None:
        stage, step = module.stage, module.gradient_steps
        is_new = stage != self._stage
        if getattr(module, "done", False) or not (
            step >= self._due or is_new and self.probe_stages
        ):
            return
        if (objective := module.stage_objective()) is None:
            return
        if is_new:
            self._report()
            self._begin(stage, step)
        self._step, self._due = step, step + self.every_n_steps
        loss_fn, params = objective[0], trainable(objective[1])
        if is_new and self.probe_stages:
            self.estimates[stage] = estimate_gradient_domination(loss_fn, params, self.level)

        def noted(journal: Journal) -> Tensor:
            with journal:
                return loss_fn()

        seed = 2 * step
        here = _evaluate(noted, params, seed)
        if self._held is not None:
            before = _evaluate(noted, params, seed, self._held.x)
            self._smoothness.update(here.x - before.x, here.gradient - before.gradient)
        self._held = here
        self._record(here, _evaluate(noted, params, seed + 1), step - self._first_step, math.inf)
        if step >= self._next_report and self._count >= _FIRST_REPORT:
            self._next_report = step + (step - self._first_step) // 2
            self._report()

    def _record(self, first: _Sample, second: _Sample, steps: int, batches: float) -> None:
        losses = torch.stack([first.loss, second.loss])
        gradients = torch.stack([first.gradient, second.gradient])
        self._fit.update(losses, gradients, batches)
        self._rate.update(steps, losses.double().mean())
        self._count += 1
        self._log(self._fit.latest(), "domination")

    def _report(self) -> None:
        if self._stage is None:
            return
        seen = self._fit.observations()
        if not self.probe_stages:
            fit = fit_along_path(seen, self.level)
            if self._failure:
                fit = GradientDomination(reason=self._failure)
            elif self._is_staged and fit.reason:
                fit = GradientDomination(reason=f"{fit.reason} probe_stages=True needs no path.")
            self.estimates[self._stage] = fit
        fit = self.estimates[self._stage]
        prefix = f"domination/stage_{self._stage}" if self._is_staged else "domination"

        low, high = fit.interval or (None, None)
        scalars: dict[str, Any] = {"beta": fit.beta, "beta_low": low, "beta_high": high}
        scalars |= {"constant": fit.constant, "level": fit.level}
        scalars |= {"step_exponent": fit.step_exponent, "predicted_rate": fit.rate}
        if len(seen.loss) > 1:
            scalars["observed_rate"] = self._rate.compute()
            scalars["smoothness"] = self._smoothness.compute()
            scalars |= {
                f"noise_{k}": value for k, value in noise_constants(seen, self.level).items()
            }
        self._log(scalars, prefix)

        boards = [x for x in self._trainer.loggers if isinstance(x, TensorBoardLogger)]
        for board in boards:
            board.experiment.add_text(f"{prefix}/verdict", str(fit), self._step)
        # A run may have hundreds of short stages, with nothing to draw.
        has_points = fit.beta or len(seen.loss) >= (FEWEST_POINTS if self._is_staged else 1)
        if not (boards and self._trainer.is_global_zero and has_points):
            return
        gaps, norms = fit.gaps, fit.gradient_norms
        if fit.beta is None:
            gaps = seen.loss - (seen.loss.min() if self.level is None else self.level)
            norms = np.sqrt(seen.square.clip(min=0))
        picture = draw_fit(gaps, norms, fit)
        for board in boards:
            board.experiment.add_image(f"{prefix}/fit", picture, self._step, dataformats="HWC")

    def _log(self, scalars: dict[str, Any], prefix: str) -> None:
        known = {name: float(value) for name, value in scalars.items() if value is not None}
        row = {f"{prefix}/{name}": value for name, value in known.items() if math.isfinite(value)}
        for logger in self._trainer.loggers if row else ():
            logger.log_metrics(row, self._step)


def _evaluate(
    loss_fn: Callable[[Journal], Tensor], params: Params, seed: int, x: Tensor | None = None
) -> _Sample:
    """The loss and gradient at `x`, or at the current parameters, leaving no trace."""
    tensors = trainable(params)
    with untouched([] if x is None else tensors) as journal, own_global_rng(seed):
        if x is None:
            x = flatten(tensors)
        else:
            assign(tensors, x)
        loss = loss_fn(journal)
        gradient = flat_gradient(loss, tensors)
        return _Sample(x, loss.detach().reshape(()), gradient)
