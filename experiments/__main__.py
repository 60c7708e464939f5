"""`python -m experiments NAME [--quick] [--out DIR]` writes DIR/NAME.png and DIR/NAME.json.

Each experiment is a module with `run(quick, **options) -> (results, figure)`, and, if it has
options of its own, `add_arguments(parser)`.
"""

import argparse
import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

EXPERIMENTS = (
    "frozen_lake",
    "dice",
    "committal",
    "monomials",
    "diagnostics",
    "hpmd",
    "stall",
    "local_rates",
    "runs",
    "neural",
    "results",
    "control",
    "benchmark",
)


def main(argv: Sequence[str] | None = None) -> None:
    """Run one experiment and write its files."""
    parser = argparse.ArgumentParser("python -m experiments", add_help=False, allow_abbrev=False)
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("--quick", action="store_true", help="a small version, in under 30 s")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write to")
    module = import_module(f"experiments.{parser.parse_known_args(argv)[0].name}")
    parser.description = module.__doc__
    parser.add_argument("-h", "--help", action="help")
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    options = vars(parser.parse_args(argv))
    out = options.pop("out") / options.pop("name")

    out.parent.mkdir(parents=True, exist_ok=True)
    results, figure = module.run(**options)
    out.with_suffix(".json").write_text(json.dumps(results, indent=1, default=lambda x: x.tolist()))
    figure.savefig(out.with_suffix(".png"), dpi=110)
    print(f"Wrote {out}.png and {out}.json")


if __name__ == "__main__":
    main()
