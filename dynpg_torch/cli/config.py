"""YAML configs in Lightning's style: `class_path` names a callable, `init_args` its arguments."""

import sys
from argparse import Namespace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from dynpg_torch.cli.arguments import numbers
from dynpg_torch.problems.lookup import call

Config = dict[str, Any]
_LOOKUP = "dynpg_torch.load_problem"


def read_config(path: Path) -> Config:
    """A config file's `model` and `trainer` sections."""
    try:
        config = numbers(yaml.safe_load(path.read_bytes()))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("model"), dict):
        raise ValueError(f"{path} needs a `model` section with class_path and init_args.")
    model = config["model"]
    for key in (config.keys() - {"model", "trainer"}) | (
        model.keys() - {"class_path", "init_args"}
    ):
        raise ValueError(
            f"{path} has an unknown key {key!r}. It takes `trainer`, and `model` with class_path "
            "and init_args."
        )
    model["init_args"] = model.get("init_args") or {}
    return {"model": model, "trainer": config.get("trainer") or {}}


def instantiate(value: Any) -> Any:
    """Build every `class_path` inside `value`, innermost first."""
    if isinstance(value, list):
        return [instantiate(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: instantiate(item) for key, item in value.items()}
    path = str(value["class_path"])
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        function = resolve_name(path if "." in path else f"dynpg_torch.{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import the class_path {path!r}: {error}.") from error
    return call(function, path, **instantiate(value.get("init_args") or {}))


def problem_config(arguments: Namespace, configured: Any = None) -> Config:
    """The problem that the command line names, or else `configured`, with its options applied."""
    named = arguments.problem or configured
    if named is None:
        raise ValueError("Name a problem, such as FrozenLake8x8-v1.")
    if isinstance(named, str):
        # A run must find its file again from any folder.
        file, colon, attribute = named.rpartition(":") if ".py:" in named else (named, "", "")
        name = f"{Path(file).resolve()}{colon}{attribute}" if Path(file).is_file() else named
        named = {"class_path": _LOOKUP, "init_args": {"name": name}}
    given = {name: getattr(arguments, name) for name in ("horizon", "discount")}
    options = {name: value for name, value in given.items() if value is not None}
    options.update(arguments.param, **({"model_free": True} if arguments.model_free else {}))
    return {**named, "init_args": {**(named.get("init_args") or {}), **options}}
