"""Explaining a mistake in a user's simulator before training starts."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dynpg_torch.policies import DiscreteActions
from dynpg_torch.problems.problem import check_criterion
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import Stepper, select
from dynpg_torch.runtime.seeds import seeded

# Few states have a dimension of this size, so a transposed batch shows.
_ROWS = 7
_TIMES = 6
CHECK_STEPS = 2 * _ROWS * _TIMES


def check_simulator(problem: Simulator) -> int:
    """Try `problem` on a few states, and raise a ValueError that explains any mistake.

    It checks the attributes, the shapes, dtypes and finiteness of what each method returns, and
    that all randomness comes from `generator`.

    Returns:
        The number of transitions that the check drew.
    """
    for name in ("observation_space", "action_space"):
        if not hasattr(problem, name):
            raise ValueError(f"{type(problem).__name__} needs `{name}`, a Gymnasium space.")
    horizon, _ = check_criterion(problem.horizon, problem.discount)
    stepper = Stepper(problem)
    _check_stop_action(stepper)
    state = _repeatable("reset", lambda generator: problem.reset(_ROWS, generator))
    _check_states("reset", state)
    probe = [state]
    for t in range(min(horizon or _TIMES, _TIMES)):
        state, reward = _check_time(stepper, state, t)
        probe += [state, reward]
    vars(problem)["_probe"] = tuple(float(part.double().abs().sum()) for part in probe)
    return stepper.steps


def _check_stop_action(stepper: Stepper) -> None:
    problem, head = stepper.problem, stepper.head
    fits = problem.horizon and isinstance(head, DiscreteActions) and head.n == 2
    if problem.stop_action is not None and not (
        fits and problem.stop_action in problem.action_space
    ):
        raise ValueError(
            f"stop_action is {problem.stop_action!r}. It must be one of two Discrete actions, in a "
            "problem with a horizon; otherwise leave it out."
        )


def _check_time(stepper: Stepper, state: Tensor, t: int) -> tuple[Tensor, Tensor]:
    problem, head = stepper.problem, stepper.head
    drawn = _repeatable("sample_states", lambda g: problem.sample_states(_ROWS, t, g))
    if drawn is not None:
        _check_states("sample_states", drawn, state)
    _check_observations(stepper, state, t)
    mask = _repeatable("action_mask", lambda _: problem.action_mask(state, t))
    if mask is not None:
        if not isinstance(head, DiscreteActions):
            raise ValueError("action_mask applies to Discrete actions only: return None.")
        _check_tensor("action_mask", "a mask", mask, (_ROWS, head.n), torch.bool)
    stepper.look(state, t)
    outputs = torch.zeros(_ROWS, head.n * (1 if isinstance(head, DiscreteActions) else 2))
    outputs = outputs if mask is None else outputs.masked_fill(~mask, -torch.inf)
    action = head.to_space(head.sample(outputs, seeded(t)))

    def step(generator: torch.Generator) -> Any:
        stepper.steps += _ROWS
        return problem.step(state.clone(), action.clone(), t, generator)

    result = _repeatable("step", step)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise ValueError("step must return three tensors: (state, reward, terminated).")
    after, reward, ended = result
    _check_tensor("step", "a reward", reward, (_ROWS,))
    _check_tensor("step", "terminated", ended, (_ROWS,), torch.bool)
    if not bool(reward.isfinite().all()):
        raise ValueError(
            f"step returned a reward that is NaN or infinite at t={t}. Rewards must be finite; "
            "forbid an action with action_mask."
        )
    _check_tensor("step", "a state", after, tuple(state.shape))
    after = select(ended, state.to(after.dtype), after)
    _check_states("step", after, state)
    return after, reward


def _check_observations(stepper: Stepper, state: Tensor, t: int) -> None:
    obs = _repeatable("observe", lambda _: stepper.problem.observe(state, t))
    way_out = "Change observation_space, or define observe(state, t) to match it."
    try:
        x, single = stepper.observations.pack(obs)
    except ValueError as error:
        raise ValueError(f"{error} {way_out}") from error
    if single or len(x) != _ROWS:
        raise ValueError(f"observe must return one observation for each of n states. {way_out}")


def _check_states(method: str, state: Any, like: Tensor | None = None) -> None:
    shape = getattr(state if like is None else like, "shape", ())
    _check_tensor(method, "a state", state, (_ROWS, *shape[1:]))
    if like is not None and state.dtype != like.dtype:
        raise ValueError(
            f"{method} returned states of dtype {state.dtype}, but reset returned {like.dtype}. "
            "Use one dtype in both."
        )
    if bool(state.isnan().any()):
        raise ValueError(f"{method} returned a state that holds NaN. States must be numbers.")


def _check_tensor(
    method: str, what: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(
            f"{method} returned {what} of type {type(value).__name__}. Return a torch tensor "
            "with one row per state."
        )
    if value.shape != shape:
        raise ValueError(
            f"{method} returned {what} of shape {list(value.shape)} for n = {_ROWS} states. "
            f"Return shape {list(shape)}."
        )
    if dtype is not None and value.dtype != dtype:
        raise ValueError(f"{method} returned {what} of dtype {value.dtype}. Return {dtype}.")


def _global_states() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "NumPy": pickle.dumps(np.random.get_state()),
        "Python": random.getstate(),
    }


def _repeatable(method: str, call: Callable[[torch.Generator], Any]) -> Any:
    """Call twice with equal generators, and return the result if nothing else moved it."""
    before = _global_states()
    first, second = call(seeded(0)), call(seeded(0))
    for name, state in _global_states().items():
        if state != before[name]:
            raise ValueError(
                f"{method} uses {name}'s global random generator. Draw all randomness in reset, "
                "step and sample_states from their `generator`, as in "
                "torch.randn(n, generator=generator): actions are compared under the same noise."
            )
    if not _same(first, second):
        raise ValueError(
            f"{method} gave two results for the same arguments. Keep no episode state or random "
            "generator on the simulator: use the `state` and `generator` that are passed in."
        )
    return first


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return _same(list(first.values()), list(second.values()))
    if isinstance(first, tuple | list):
        return all(map(_same, first, second))
    if isinstance(first, Tensor):
        return torch.equal(first.nan_to_num(), second.nan_to_num())
    return True
