"""The command line's grammar."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from dynpg_torch import __version__

ALGORITHMS = ("DynPG", "DynAC", "DynNPG", "SimPG", "PG", "NPG", "HPMD")
SETTINGS = ("policy", "gradient", "preset", "epsilon", "max_env_steps", "seed")
_PROBLEM = "a Gymnasium id, a catalogue name, a .csv or .npz file, or module:object"
_SOURCE = "a run's folder or a policy file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dynpg: error: {message} (see {self.prog} --help)\n")


def numbers(value: Any) -> Any:
    """Parsed YAML with strings such as "1e-3" as numbers, which YAML 1.1 leaves as text."""
    if isinstance(value, dict):
        return {key: numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [numbers(item) for item in value]
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def _pair(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    with suppress(yaml.YAMLError):
        if equals:
            return name.replace("-", "_"), numbers(yaml.safe_load(value))
    raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")


def _algorithm(text: str) -> str:
    return next((name for name in ALGORITHMS if name.lower() == text.lower()), text)


def _add_pairs(parser: argparse.ArgumentParser, flag: str, text: str) -> None:
    parser.add_argument(
        flag, type=_pair, action="append", default=[], metavar="NAME=VALUE", help=text
    )


def _add_problem(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("problem", nargs=None if required else "?", help=_PROBLEM)
    parser.add_argument("--horizon", type=int, help="the number of decisions in an episode")
    parser.add_argument("--discount", type=float, help="the weight of the next step's reward")
    _add_pairs(parser, "--param", "a parameter of the problem; may be repeated")
    parser.add_argument(
        "--model-free", action="store_true", help="use only an environment's reset and step"
    )


def make_parser() -> argparse.ArgumentParser:
    """The parser of `dynpg`."""
    parser = _Parser(prog="dynpg", description="Train, solve and export dynamic policies.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.add_argument("--debug", action="store_true", help="show an error's traceback")
        return added

    fit = command("fit", "train a policy")
    _add_problem(fit, required=False)
    fit.add_argument("--algorithm", type=_algorithm, choices=ALGORITHMS)
    fit.add_argument("--config", type=Path, help="a YAML file; other options override it")
    fit.add_argument("--out", type=Path, help="the run's folder; a new one under runs/ by default")
    fit.add_argument(
        "--resume",
        type=Path,
        nargs="?",
        const=True,
        metavar="RUN",
        help="carry on with a run's folder or checkpoint; that of --out by default",
    )
    fit.add_argument("--policy", choices=("tabular", "mlp"))
    fit.add_argument("--gradient", choices=("exact", "sampled"))
    fit.add_argument("--preset", choices=("paper",), help="run the algorithm as published")
    fit.add_argument("--epsilon", type=float, help="the error to stop at")
    fit.add_argument("--max-env-steps", type=int, help="a cap on simulator or environment steps")
    fit.add_argument("--seed", type=int)
    _add_pairs(fit, "--set", "any other setting of the algorithm; may be repeated")
    _add_pairs(fit, "--trainer", "an argument of Lightning's Trainer; may be repeated")

    solve = command("solve", "solve a tabular problem exactly")
    _add_problem(solve, required=True)
    solve.add_argument("--tol", type=float, default=1e-8, help="the error wanted")
    solve.add_argument("--out", type=Path, help="write the policy: .safetensors, .csv, .onnx, .pt2")

    evaluate = command("evaluate", "measure a policy's value")
    evaluate.add_argument("source", help=_SOURCE)
    _add_problem(evaluate, required=False)
    evaluate.add_argument("--stochastic", action="store_true", help="sample the actions")
    evaluate.add_argument("--episodes", type=int, help="how many episodes to sample")
    evaluate.add_argument("--seed", type=int, default=0)

    export = command("export", "write a policy for use elsewhere")
    export.add_argument("source", help=_SOURCE)
    export.add_argument("out", type=Path, help="the file to write: .onnx, .pt2 or .csv")

    export.add_argument(
        "--mask",
        action=argparse.BooleanOptionalAction,
        help="add an input for the legal actions; the default if the run's simulator has masks",
    )

    plan = command("plan", "print the steps that the theorems ask for")
    _add_problem(plan, required=True)
    plan.add_argument("--epsilon", type=float, required=True, help="the error allowed")
    return parser
