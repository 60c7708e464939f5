"""Figures, and labels that show users' names as they are."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Otherwise a name with two dollar signs would be typeset as a formula, or fail to draw.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def canvas(axes: Axes | None) -> tuple[Figure, Axes]:
    """The given axes and their figure, or new ones."""
    if axes is None:
        axes = Figure(figsize=(7, 4.2), layout="constrained").subplots()
    figure = axes.get_figure()
    assert figure is not None
    return figure.figure, axes


def legend(axes: Axes, handles: Sequence[Any], names: Sequence[Any], **options: Any) -> None:
    """Add a legend. Names go in afterwards, as Matplotlib drops those that start with "_"."""
    made = axes.legend(handles, ["name"] * len(names), **options)
    for text, name in zip(made.get_texts(), names, strict=True):
        text.set(text=str(name), **PLAIN)
