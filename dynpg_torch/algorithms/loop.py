"""The one training loop."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from dynpg_torch.algorithms import checkpoints
from dynpg_torch.algorithms.choose import make_learner
from dynpg_torch.algorithms.curves import Curves
from dynpg_torch.algorithms.learners.base import Objective
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.algorithms.trainer_defaults import adapt_trainer
from dynpg_torch.policies import Policy
from dynpg_torch.problems.problem import Problem
from dynpg_torch.runtime.ranks import Ranks
from dynpg_torch.runtime.seeds import own_global_rng, seeded

_LONG_RUN_SECONDS = 1800
_HISTORY = 4096
# A resumed run may be given another budget, and takes its seed from the checkpoint.
_MAY_CHANGE = ("seed", "max_env_steps")


class Algorithm(LightningModule):
    """The base of every algorithm: `Trainer().fit(model)` trains it and stops by itself.

    A Lightning step is a chunk of inner steps, and an epoch ends whenever a chunk finishes a stage.

    Args:
        problem: A `TabularMDP`, a `Simulator` or a `GymnasiumProblem`.
        policy: "tabular", "mlp" or your own network. None picks what suits the problem.
        gradient: "exact" or "sampled". None is exact where there is a model.
        preset: "paper" for the published algorithm, with the theorems' steps.
        epsilon: The error to stop at.
        max_env_steps: A cap on simulator or environment steps.
        seed: The source of all randomness.
        **options: Further fields of `Settings`.

    Attributes:
        history: The logged curves, one dict a chunk. A long run keeps a thinned set.
    """

    name: ClassVar[str]

    def __init__(
        self,
        problem: Problem,
        policy: str | nn.Module | None = None,
        gradient: str | None = None,
        preset: str | None = None,
        epsilon: float | None = None,
        max_env_steps: int | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        options.update(policy=policy, gradient=gradient, preset=preset, epsilon=epsilon)
        options.update(max_env_steps=max_env_steps, seed=seed)
        self.problem = problem
        self._build(Settings.checked(self.name, options))
        # Lightning counts optimiser steps and DDP wants a parameter; learners step their own.
        self.clock = nn.Parameter(torch.zeros(()))
        self.curves = Curves()
        self.history: list[dict[str, float]] = []
        self._default_dtype = torch.get_default_dtype()
        self._stage_ended = False
        self._pending: dict[str, Any] | None = None
        if self.learner.seconds > _LONG_RUN_SECONDS:
            warnings.warn(
                f"This run will take about {self.learner.seconds / 3600:,.1f} hours at the "
                'theorem\'s step count. Raise epsilon, set steps, or leave out preset="paper".',
                stacklevel=2,
            )

    def _build(self, settings: Settings) -> None:
        with own_global_rng(settings.seed):
            self.learner = make_learner(self.problem, settings).eval()
        self.hparams.update({k: v for k, v in self.settings.given().items() if _is_plain(v)})

    @property
    def settings(self) -> Settings:
        """The settings, with `policy` and `gradient` filled in."""
        return self.learner.settings

    @property
    def policy(self) -> Policy:
        """The policy trained so far."""
        return self.learner.policy

    @property
    def policies(self) -> Sequence[Policy]:
        """With `runs`, each run's policy. The first has the weights of `policy`."""
        return getattr(self.learner, "policies", [self.policy])

    @property
    def run_curves(self) -> dict[str, np.ndarray]:
        """Each curve as an array [runs, points]. Without `runs` there is one row."""
        if curves := getattr(self.learner, "run_curves", None):
            return curves
        names = {name: None for row in self.history for name in row}
        return {name: np.array([[row.get(name, np.nan) for row in self.history]]) for name in names}

    @property
    def stack(self) -> Policy | None:
        """All stages' policies as one time-dependent policy, if they are kept."""
        return self.policy if self.policy.horizon else self.learner.stack

    @property
    def stage(self) -> int:
        """The number of stages finished."""
        return self.learner.stage

    @property
    def gradient_steps(self) -> int:
        """The number of inner steps taken."""
        return self.learner.gradient_steps

    @property
    def env_steps(self) -> int:
        """The number of simulator or environment steps taken, over all ranks."""
        return self.learner.env_steps

    @property
    def done(self) -> bool:
        """Whether training has finished."""
        return self.learner.done

    @property
    def error_bound(self) -> float | None:
        """With exact gradients, a certified bound on the policy's loss in any state."""
        return self.learner.error_bound

    def forward(self, obs: Any, t: Any = None, mask: Any = None) -> Any:
        """The policy's distribution of actions."""
        return self.policy(obs, t, mask)

    def stage_objective(self) -> Objective | None:
        """The current stage's loss and its parameters, for diagnostics."""
        return self.learner.stage_objective()

    # Training

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        """The only hook that runs before Lightning settles its epoch limit."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            adapt_trainer(trainer)

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        # DDP cannot follow a stack that grows, so learners reduce what they share themselves.
        named = (self.named_parameters, self.named_buffers)
        return [name for f in named for name, _ in f(remove_duplicate=False) if name != "clock"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """The optimiser whose steps count the chunks."""
        return torch.optim.SGD([self.clock], lr=0.0)

    def train_dataloader(self) -> "_Ticks":
        """An endless source of empty batches, as learners make their own data."""
        return _Ticks()

    def on_fit_start(self) -> None:
        """Join the other ranks."""
        trainer = self.trainer
        self.train()  # Lightning warns of modules that start in eval mode
        self.learner.ranks = Ranks(trainer.global_rank, trainer.world_size, self.device)
        if trainer.world_size > 1 and not self.learner.chunks:
            # A user's own network may have been drawn differently on each rank.
            self.learner.load_state_dict(trainer.strategy.broadcast(self.learner.state_dict()))
        trainer.should_stop = self.done
        with warnings.catch_warnings():
            # Lightning wraps its data source with a call that torch has deprecated.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            trainer.fit_loop.setup_data()

    def on_train_start(self) -> None:
        """Record the settings."""
        self.learner.eval()
        self._stage_ended = False
        for logger in self.loggers:
            logger.log_hyperparams({"algorithm": self.name, **self.hparams})

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """End the epoch if the last chunk finished a stage."""
        ended, self._stage_ended = self._stage_ended or self.done, False
        return -1 if ended else None

    def training_step(self, batch: Any, batch_idx: int) -> None:
        """Run one chunk, on a random stream that depends only on the seed and its number."""
        learner, seed = self.learner, self.settings.seed
        stage = learner.stage
        # A "-true" precision changes the default dtype for this step, which would reach the
        # problem's own tensors. Lightning resets it afterwards.
        torch.set_default_dtype(self._default_dtype)
        with own_global_rng(seed, learner.chunks):
            learner.advance(seeded(seed, learner.chunks))
            learner.chunks += 1
            self._log(learner.report())
        self.optimizers().step()  # type: ignore[union-attr]
        self._stage_ended = learner.stage != stage
        if self.done:
            self.trainer.should_stop = True

    def _log(self, scalars: dict[str, float]) -> None:
        self.curves.update({**scalars, "stage": self.stage, "env_steps": self.env_steps})
        means = self.curves.compute()
        self.curves.reset()
        self.trainer.callback_metrics.update(means)
        row = {name: float(mean) for name, mean in means.items()}
        for logger in self.loggers:
            logger.log_metrics(row, step=self.gradient_steps)
        if len(self.history) >= _HISTORY:
            del self.history[1 : _HISTORY // 2 : 2]
        self.history.append({"gradient_steps": self.gradient_steps, **row})

    @rank_zero_only
    def on_train_end(self) -> None:
        """Log the learner's pictures."""
        boards = [logger for logger in self.loggers if isinstance(logger, TensorBoardLogger)]
        for name, figure in self.learner.figures().items() if boards else ():
            for board in boards:
                board.experiment.add_figure(name, figure, self.gradient_steps)

    def on_fit_end(self) -> None:
        """Leave the policy ready to act."""
        self.learner.eval().close()
        self.learner.ranks = Ranks()

    # Checkpoints

    def _identity(self) -> dict[str, Any]:
        given = {k: v if _is_plain(v) else "custom" for k, v in self.settings.given().items()}
        return {"algorithm": self.name, **{k: v for k, v in given.items() if k not in _MAY_CHANGE}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what the `state_dict` does not hold."""
        checkpoint[checkpoints.KEY] = {
            "version": checkpoints.FORMAT_VERSION,
            "problem": self.problem.signature(),
            "settings": self._identity(),
            "seed": self.settings.seed,
            "max_env_steps": self.settings.max_env_steps,
            "learner": self.learner.snapshot(),
            "history": self.history,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Check that the checkpoint is this run's, before any weight is loaded."""
        record = checkpoints.run_record(checkpoint)
        checkpoints.check_same("another problem", record["problem"], self.problem.signature())
        checkpoints.check_same("a run with other settings", record["settings"], self._identity())
        if record["seed"] != self.settings.seed:
            self._build(replace(self.settings, seed=record["seed"]))
        self._pending = record

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Load the weights, and after them the rest of a checkpoint."""
        keys = super().load_state_dict(state_dict, *args, **kwargs)
        record, self._pending = self._pending, None
        if record is not None:
            self.learner.restore(record["learner"])
            self.history = list(record["history"])
            old, new = record["max_env_steps"], self.settings.max_env_steps
            if self.done and self.env_steps and old and (new is None or new > old):
                self.learner.extend()
        return keys

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Take up the run in a checkpoint, given as a path or as its contents."""
        if not isinstance(checkpoint, dict):
            checkpoint = checkpoints.read_checkpoint(checkpoint)
        self.on_load_checkpoint(checkpoint)
        self.load_state_dict(checkpoint["state_dict"])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, **arguments: Any
    ) -> Self:
        """Rebuild a run, finished or not; `Trainer().fit` then carries on with it.

        A checkpoint holds no code, so pass `problem`, and any network, function or array that
        was among the settings.
        """
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        saved = dict(checkpoint[checkpoints.KEY]["settings"])
        custom = [name for name, value in saved.items() if value == "custom"]
        if missing := [name for name in ("problem", *custom) if name not in arguments]:
            raise ValueError(f"A checkpoint holds no code or model: pass {', '.join(missing)}.")
        arguments.pop("weights_only", None)
        model = cls(**{**checkpoint["hyper_parameters"], **arguments})
        model.load_checkpoint(checkpoint)
        return model if map_location is None else model.to(map_location)


class _Ticks:
    """Has no length, which Lightning would cache, and an empty state, so it resumes quietly."""

    def __iter__(self) -> Iterator[int]:
        return repeat(0)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return len(value) <= 16 and all(map(_is_plain, value))
    return type(value) in (str, int, float, bool)
