"""Convergence curves, with a band over the runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray as Array

from dynpg_torch.plots.canvas import PLAIN, canvas, legend

_GRID = 400
_LABELS = {"gap": "optimality gap", "env_steps": "environment steps"}


def convergence(
    models: Any,
    y: str = "gap",
    x: str = "gradient_steps",
    band: tuple[float, float] | None = (0.1, 0.9),
    log: str | None = None,
    axes: Axes | None = None,
) -> Figure:
    """Draw each model's median curve, and shade between two quantiles of its runs.

    Args:
        models: A trained model, a list of them, or a dict from labels to them. In place of a model
            there may be a dict of arrays [runs, points], such as its `run_curves`.
        y: The curve to draw, such as "gap" or "value".
        x: The curve to draw it against, such as "gradient_steps" or "env_steps".
        band: The two quantiles, or None for no band.
        log: The logarithmic axes: "", "x", "y" or "xy". The default is "xy" for a gap, else "".
        axes: Where to draw; a new figure by default.
    """
    if band is not None and not (len(band) == 2 and 0 <= band[0] <= band[1] <= 1):
        raise ValueError(f"band is {band!r}; give two rising quantiles, such as (0.1, 0.9).")
    if log not in (None, "", "x", "y", "xy"):
        raise ValueError(f'log is {log!r}; give "", "x", "y" or "xy".')
    log = ("xy" if "gap" in y else "") if log is None else log
    if isinstance(models, Mapping):
        named = list(models.items())
    else:
        listed = models if isinstance(models, list | tuple) else [models]
        named = [(getattr(model, "name", i), model) for i, model in enumerate(listed)]
    figure, axes = canvas(axes)
    lines, positive = [], {"x": False, "y": False}
    for name, model in named:
        places, runs = _aligned(_curve(name, model, x), _curve(name, model, y), "x" in log)
        low, median, high = np.nanquantile(runs, [*(band or (0, 1)), 0.5], 0)[[0, 2, 1]]
        lines += axes.plot(places, median, marker="o" if len(places) < 15 else None, markersize=3)
        if band and len(runs) > 1:
            axes.fill_between(places, low, high, color=lines[-1].get_color(), alpha=0.2, lw=0)
        positive["x"] |= bool((places > 0).any())
        positive["y"] |= bool(((high if band else median) > 0).any())
    axes.set(**{f"{axis}scale": "log" for axis in log if positive[axis]})
    axes.set_xlabel(_LABELS.get(x, x.replace("_", " ")), **PLAIN)
    axes.set_ylabel(_LABELS.get(y, y.replace("_", " ")), **PLAIN)
    legend(axes, lines, [name for name, _ in named])
    return figure


def _curve(name: Any, model: Any, key: str) -> Array:
    curves = getattr(model, "run_curves", model)
    if not isinstance(curves, Mapping):
        raise ValueError(f"{name!r} is neither a model nor a dict of curves.")
    if key not in curves:
        found = f"It has: {', '.join(curves)}." if curves else "Train it first."
        raise ValueError(f"{name!r} has no curve {key!r}. {found}")
    return np.atleast_2d(np.asarray(curves[key], float))


def _aligned(x: Array, y: Array, log: bool) -> tuple[Array, Array]:
    """Places [P] and values [runs, P]. Runs whose places differ are read as step functions."""
    x, y = np.broadcast_arrays(x, y)
    places = x[0]
    if (x != places).any():
        first, last = x[:, 0].max(), x.max()
        first = max(first, x.min(where=x > 0, initial=last)) if log else first
        places = np.unique(x[x >= first])
        if len(places) > _GRID:
            places = (np.geomspace if log else np.linspace)(first, last, _GRID)
        pairs = zip(x, y, strict=True)
        y = np.stack([run[at.searchsorted(places, side="right") - 1] for at, run in pairs])
    shown = ~np.isnan(y).all(0) & ((places > 0) | (not log))
    return places[shown], y[:, shown]
