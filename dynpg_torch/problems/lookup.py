"""Finding a problem by the name that a command line or a config file gives it."""

import copy
import inspect
import re
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym

from dynpg_torch.problems import catalogue
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.problems.problem import Problem, check_criterion
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.problems.toy_text import NoModel

_TABLES = (".csv", ".tsv", ".txt")


def load_problem(name: str, model_free: bool = False, **parameters: Any) -> Problem:
    """The problem called `name`.

    Args:
        name: A catalogue name, a Gymnasium id, a CSV or `.npz` file, or `module:object` for a
            problem, a Gymnasium environment, or a class or function that makes either.
        model_free: Use a Gymnasium environment through `reset` and `step` even if it has a model.
        **parameters: `horizon`, `discount`, and whatever else the problem takes.
    """
    listed, suffix = {_spelling(n): n for n in catalogue.__all__}, Path(name).suffix.lower()
    if _spelling(name) in listed:
        return _made(getattr(catalogue, listed[_spelling(name)]), name, parameters)
    if suffix == ".npz":
        return call(TabularMDP.from_npz, name, name, **parameters)
    if suffix in _TABLES or Path(name).is_file():
        return call(TabularMDP.from_csv, name, name, **parameters)
    if re.search(r"-v\d+$", name) or name in gym.registry:
        criterion = _take_criterion(parameters)
        return _environment(lambda: _make(name, parameters), model_free, criterion)
    if ":" not in name:
        raise ValueError(
            f"There is no problem {name!r}. Give a Gymnasium id such as FrozenLake-v1, a .csv or "
            f".npz file, module:object, or one of: {', '.join(catalogue.__all__)}."
        )
    found = _imported(name)
    if isinstance(found, Problem | gym.Env) or not callable(found):
        return _made(lambda: found, name, parameters, model_free)
    return _made(found, name, parameters, model_free)


def call(function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, with a ValueError that names it if it takes other arguments."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no parameters"
        raise ValueError(f"{name}: {error}. It takes: {takes}.") from None
    return function(*args, **kwargs)


def _spelling(name: str) -> str:
    """So that max-call, max_call and MaxCall are one name."""
    return re.sub("[-_]", "", name).lower()


def _take_criterion(parameters: dict[str, Any], keep: Any = ()) -> dict[str, Any]:
    names = [name for name in ("horizon", "discount") if name in parameters and name not in keep]
    return {name: parameters.pop(name) for name in names}


def _made(make: Any, name: str, parameters: dict[str, Any], model_free: bool = False) -> Problem:
    criterion = _take_criterion(parameters, keep=inspect.signature(make).parameters)
    problem = call(make, name, **parameters)
    if isinstance(problem, gym.Env):
        return _environment(lambda: make(**parameters), model_free, criterion)
    if not isinstance(problem, Problem):
        raise ValueError(f"{name} gives a {type(problem).__name__}, which is not a problem.")
    if criterion:
        horizon = criterion.get("horizon", problem.horizon)
        if horizon != problem.horizon and len(getattr(problem, "dynamics", ())) > 1:
            raise ValueError(f"{name} varies with time, so its horizon cannot be changed.")
        problem = copy.copy(problem)
        discount = criterion.get("discount", problem.discount)
        problem.horizon, problem.discount = check_criterion(horizon, discount)
    return problem


def _make(name: str, options: dict[str, Any]) -> gym.Env:
    try:
        return gym.make(name, **options)
    except (gym.error.Error, TypeError) as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from error


def _environment(make: Callable[[], Any], model_free: bool, criterion: dict[str, Any]) -> Problem:
    if not model_free:
        try:
            return TabularMDP.from_gymnasium(make(), **criterion)
        except NoModel:
            pass
    return GymnasiumProblem(make, **criterion)


def _imported(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"Cannot import {name}: {error}.") from error
    if not hasattr(found, attribute):
        raise ValueError(f"The module {module} has no {attribute!r}.")
    return getattr(found, attribute)
