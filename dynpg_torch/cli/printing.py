"""Results as lines of text."""

import math

from dynpg_torch.evaluation import Evaluation


def number(value: float) -> str:
    """Four decimals, or more where that would hide a small value."""
    digits = 4 if abs(value) >= 0.01 or not value else 2 - math.floor(math.log10(abs(value)))
    return f"{value:.{digits}f}" if digits <= 10 else f"{value:.3g}"


def evaluation_line(result: Evaluation) -> str:
    """The value beside the optimum, or beside its standard error."""
    line = f"Value {number(result.value)}"
    if result.episodes:
        line += f" +- {number(result.stderr)} (standard error, {result.episodes:,} episodes)"
    if result.gap is not None:
        line += f", optimum {number(result.value + result.gap)} (gap {result.gap:.2g})"
    return line
