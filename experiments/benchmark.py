"""Time dynpg_torch beside its peers, and each feature at three sizes. Needs the `peers` extra."""

import argparse
import os
import platform
from dataclasses import asdict
from importlib import import_module
from typing import Any

from matplotlib.figure import Figure

from experiments.benchmarks import features
from experiments.benchmarks.harness import Row

GROUPS = ("tabular", "control", "options", "features")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Let the user pick groups."""
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)


def run(quick: bool, only: Any = GROUPS) -> tuple[dict[str, Any], Figure]:
    """Run the groups one after another, each side in its own process, printing as it goes."""
    rows: list[Row] = []
    results: dict[str, Any] = {"machine": f"{platform.platform()}, {os.cpu_count()} cores"}
    for group in only:
        if group == "features":
            results["features"] = features.timings(quick)
            continue
        for row in import_module(f"experiments.benchmarks.{group}").rows(quick):
            print(_describe(row), flush=True)
            rows.append(row)
    results["rows"] = [{**asdict(row), "ratio": row.ratio} for row in rows]
    return results, _chart(rows)


def _describe(row: Row) -> str:
    verdict = "" if row.target is None else f", target {row.target:g}x"
    lines = [
        f"{row.job}: {row.ours:.4g} {row.unit} against {row.theirs:.4g} for {row.peer}: "
        f"{row.ratio:.2f}x{verdict}{'' if row.correct else '; AN ANSWER FAILED ITS CHECK'}",
        f"    {row.note}",
    ]
    for side in row.timings:
        lines.append(
            f"    {side.name}: median {side.median:.3g} s ({min(side.seconds):.3g} to "
            f"{max(side.seconds):.3g}), start-up {side.startup:.3g} s, first job "
            f"{side.first:.3g} s, peak {side.peak_mb:,.0f} MB"
        )
    return "\n".join(lines)


def _chart(rows: list[Row]) -> Figure:
    figure = Figure((10, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="peer / dynpg_torch (marks are the targets)")
    for i, row in enumerate(rows):
        met = row.correct and row.ratio >= (row.target or 1)
        axes.barh(-i, row.ratio - 1, left=1, color="tab:blue" if met else "tab:orange")
        if row.target:
            axes.plot(row.target, -i, "k|", markersize=14)
    axes.set_yticks(range(0, -len(rows), -1), [f"{row.job} ({row.peer})" for row in rows])
    return figure
