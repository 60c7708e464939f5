"""One progress bar for a whole run."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm


class RunProgress(ProgressBar):
    """Shows the stage and the value. Lightning's own bar would restart at every stage."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self.bar: Any = None

    def disable(self) -> None:
        """Show nothing, as on every rank but the first."""
        self.enabled = False

    def enable(self) -> None:
        """Show the bar."""
        self.enabled = True

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        """Open the bar."""
        self.bar = tqdm(
            total=1.0,
            initial=min(model.learner.fraction, 1.0),
            desc=model.name,
            bar_format="{l_bar}{bar}| {elapsed}{postfix}",
            miniters=0,
            disable=not self.enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        """Move the bar on."""
        learner = model.learner
        status = f"stage {learner.stage}" + (f"/{learner.stages}" if learner.stages else "")
        if model.history and "value" in model.history[-1]:
            status += f", value {model.history[-1]['value']:.6g}"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update((1.0 if learner.done else min(learner.fraction, 0.99)) - self.bar.n)

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        """Close the bar."""
        self.bar.close()
        self.bar = None

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        """Close the bar, so that the error starts on its own line."""
        if self.bar is not None:
            self.on_train_end(trainer, model)
