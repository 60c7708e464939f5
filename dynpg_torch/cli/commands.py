"""`dynpg solve`, `evaluate`, `export` and `plan`. None of them loads Lightning."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import dynpg_torch as dp
from dynpg_torch.cli import runs
from dynpg_torch.cli.config import instantiate, problem_config, read_config
from dynpg_torch.cli.printing import evaluation_line, number

_SHOWN_STATES = 20
_FORMATS = (".safetensors", ".csv", ".onnx", ".pt2")


def solve(arguments: Namespace) -> None:
    """Print the optimal value, and each state's value and first action if there are few."""
    mdp = _tabular(arguments)
    _check_format(arguments.out)
    solution = dp.solve(mdp, arguments.tol)
    print(f"Optimal value {number(solution.value)} (error at most {solution.error_bound:.1e})")
    if mdp.states <= _SHOWN_STATES:
        rows = zip(mdp.state_names, solution.values, solution.q_values.argmax(1), strict=True)
        for state, value, action in rows:
            print(f"  state {state!r}: value {number(value)}, action {mdp.action_names[action]!r}")
    if arguments.out:
        _write(solution.policy, arguments.out, mdp)


def evaluate(arguments: Namespace) -> None:
    """Print a saved policy's value on its run's problem, or on the one named."""
    policy, settings = _open(Path(arguments.source))
    problem = instantiate(problem_config(arguments, settings.get("problem")))
    deterministic = not arguments.stochastic
    result = dp.evaluate(problem, policy, deterministic, arguments.episodes, arguments.seed)
    print(evaluation_line(result))


def export(arguments: Namespace) -> None:
    """Write a saved policy in another format."""
    _check_format(arguments.out)
    policy, settings = _open(Path(arguments.source))
    mask, table = arguments.mask, arguments.out.suffix.lower() == ".csv"
    problem = None
    if settings and (table or mask is None):
        try:
            problem = instantiate(settings["problem"])
        except (ValueError, OSError) as error:
            way_out = "" if table else " To export without it, add --mask or --no-mask."
            raise ValueError(f"The run's problem cannot be built. {error}{way_out}") from error
    tabular = isinstance(problem, dp.TabularMDP)
    if table and not tabular:
        raise ValueError("A CSV file needs the folder of a run on a tabular problem.")
    if mask is None:
        # A tabular problem's mask is inside its policy; any other must be passed in.
        own = getattr(type(problem), "action_mask", dp.Simulator.action_mask)
        mask = not tabular and own is not dp.Simulator.action_mask
    _write(policy, arguments.out, problem, mask)


def plan(arguments: Namespace) -> None:
    """Print what the theorems ask for."""
    from dynpg_torch.cli.plan import describe

    print(describe(_tabular(arguments), arguments.epsilon))


def _tabular(arguments: Namespace) -> Any:
    problem = instantiate(problem_config(arguments))
    if not isinstance(problem, dp.TabularMDP):
        raise ValueError(f"{arguments.problem} has no tabular model. Train on it with `dynpg fit`.")
    return problem


def _open(source: Path) -> tuple[Any, dict[str, Any]]:
    """The policy at `source`, and the settings of its run if `source` is a run's folder."""
    if not source.is_dir():
        if not source.exists():
            raise ValueError(f"There is no run's folder or policy file {source}.")
        return dp.load_policy(source), {}
    if not (source / runs.POLICY).exists():
        raise ValueError(f"{source} holds no finished run. Finish it with `dynpg fit --resume`.")
    settings = read_config(source / runs.CONFIG)["model"]["init_args"]
    network = instantiate(settings["policy"]) if isinstance(settings.get("policy"), dict) else None
    return dp.load_policy(source / runs.POLICY, network), settings


def _check_format(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in _FORMATS:
        raise ValueError(f"Cannot write {path}: its name must end in {', '.join(_FORMATS)}.")


def _write(policy: Any, path: Path, mdp: Any, mask: bool = False) -> None:
    suffix = path.suffix.lower()
    if suffix == ".csv":
        dp.policy_to_csv(policy, mdp, path)
    elif suffix == ".safetensors":
        dp.save_policy(policy, path)
    else:
        dp.export_policy(policy, path, mask=mask)
    print(f"Wrote {path}" + (", with a mask input" if mask and suffix in _FORMATS[2:] else ""))
