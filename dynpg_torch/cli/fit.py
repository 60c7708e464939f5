"""`dynpg fit`."""

import logging
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml

import dynpg_torch as dp
from dynpg_torch.cli import runs
from dynpg_torch.cli.arguments import SETTINGS
from dynpg_torch.cli.config import Config, instantiate, problem_config, read_config
from dynpg_torch.cli.printing import evaluation_line, number
from dynpg_torch.problems.lookup import call
from dynpg_torch.problems.problem import check_criterion
from dynpg_torch.runtime.files import replacing


def fit(arguments: Namespace) -> None:
    """Train, and leave the config, the curves, a checkpoint and the policy in the run's folder."""
    folder = checkpoint = None
    if arguments.resume is not None:
        if arguments.resume is True and arguments.out is None:
            raise ValueError("Say which run to resume: --resume FOLDER.")
        folder, checkpoint = runs.earlier_run(
            arguments.out if arguments.resume is True else arguments.resume
        )
        if arguments.out is not None and arguments.out.resolve() != folder.resolve():
            raise ValueError("A resumed run stays in its own folder: leave out --out.")
    config = _config(arguments, arguments.config or (folder and folder / runs.CONFIG))
    model = _model(config)

    # Only now, so that a mistake above is reported without waiting for Lightning.
    from lightning import Trainer
    from lightning.pytorch.utilities import rank_zero_only

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    options = {"enable_model_summary": False, **instantiate(config["trainer"])}
    call(Trainer, "trainer", **options)  # a bad option must not leave a folder behind
    first = getattr(rank_zero_only, "rank", 0) == 0
    say = print if first else lambda *_, **__: None
    if checkpoint is not None:
        model.load_checkpoint(checkpoint)
    if folder is None:
        label = f"{_label(config)}-{model.name}"
        folder = runs.new_folder(arguments.out, label) if first else arguments.out or Path("runs")
    if first:
        with replacing(folder / runs.CONFIG) as draft:
            draft.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")

    settings, quoted = model.settings, shlex.quote(str(folder))
    policy = settings.policy if isinstance(settings.policy, str) else "custom"
    say(
        f"{'Training' if checkpoint is None else 'Resuming'} {model.name} on {_label(config)}: "
        f"{policy} policy, {settings.gradient} gradients.",
        flush=True,
    )
    trainer = _trainer(options, folder)
    try:
        trainer.fit(model)
    except SystemExit:
        say(f"Stopped. To carry on: dynpg fit --resume {quoted}", file=sys.stderr)
        if trainer.interrupted and getattr(sys.exception(), "code", None) == 1:
            raise KeyboardInterrupt from None
        raise
    if first:
        dp.save_policy(model.policy, folder / runs.POLICY)
        print(_outcome(model))
        if not model.done:
            print(f"Cut short by the Trainer. To carry on: dynpg fit --resume {quoted}")
        print(f"Policy: {folder / runs.POLICY}")
        print(f"Curves: {_tensorboard()} --logdir {quoted}")


def _config(arguments: Namespace, path: Path | None) -> Config:
    """The file's config with the command line's options laid over it."""
    config = read_config(path) if path else {"model": {"init_args": {}}, "trainer": {}}
    settings = config["model"]["init_args"]
    settings["problem"] = problem_config(arguments, settings.get("problem"))
    given = {name: getattr(arguments, name) for name in SETTINGS}
    settings.update({name: value for name, value in given.items() if value is not None})
    settings.update(arguments.set)
    config["trainer"].update(arguments.trainer)
    if arguments.algorithm:
        config["model"]["class_path"] = f"dynpg_torch.{arguments.algorithm}"
    return config


def _model(config: Config) -> Any:
    """Build the model, noting in `config` the algorithm chosen if it names none."""
    settings = config["model"]["init_args"]
    problem = instantiate(settings["problem"])
    # Rollouts give the better policy, but need restarts, and grow dear as the discount nears 1.
    stored = isinstance(problem, dp.TabularMDP)
    if isinstance(problem, dp.Simulator) and not stored:
        horizon, discount = check_criterion(problem.horizon, problem.discount)
        stored = horizon is not None or discount <= 0.99
    path = config["model"].get("class_path") or f"dynpg_torch.{'DynPG' if stored else 'DynAC'}"
    config["model"] = {"class_path": path, "init_args": settings}
    model = instantiate({"class_path": path, "init_args": {**settings, "problem": problem}})
    if not isinstance(model, dp.Algorithm):
        raise ValueError(f"The model's class_path {path!r} is not one of the algorithms.")
    return model


def _label(config: Config) -> str:
    problem = config["model"]["init_args"]["problem"]
    names = (
        problem["init_args"].get(key) for key in ("name", "env_or_id", "id_or_factory", "path")
    )
    name = next((name for name in names if isinstance(name, str)), None)
    return Path(name).name if name else str(problem["class_path"]).rpartition(".")[2]


def _trainer(options: dict[str, Any], folder: Path) -> Any:
    from lightning import Trainer
    from lightning.pytorch.loggers import TensorBoardLogger

    from dynpg_torch.algorithms.autosave import Autosave

    callbacks = options.get("callbacks") or []
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    if options.get("enable_checkpointing", True):
        callbacks = [*callbacks, Autosave(folder / runs.CHECKPOINT)]
    logger = TensorBoardLogger(folder, name="", version="", default_hp_metric=False)
    return Trainer(
        **{"logger": logger, "default_root_dir": folder, **options, "callbacks": callbacks}
    )


def _outcome(model: Any) -> str:
    if isinstance(model.problem, dp.TabularMDP) or model.settings.max_env_steps is None:
        return evaluation_line(dp.evaluate(model.problem, model.policy))
    # Evaluating would take steps beyond the cap.
    value = model.history[-1].get("value") if model.history else None
    seen = "" if value is None else f"; training last estimated a value of {number(value)}"
    return f"Took {model.env_steps:,} steps{seen}. `dynpg evaluate` measures the policy."


def _tensorboard() -> str:
    """The command that starts TensorBoard, even where this environment is not activated."""
    beside = Path(sys.executable).with_name("tensorboard")
    return shlex.quote(str(beside)) if beside.exists() else "tensorboard"
