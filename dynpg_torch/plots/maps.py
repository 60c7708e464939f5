"""What a policy does, over time and states."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy import ndarray as Array
from torch import Tensor

from dynpg_torch.exact.policies import check_horizon, tables_over_time
from dynpg_torch.plots.canvas import PLAIN, canvas, legend
from dynpg_torch.policies import Policy
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.seeds import seeded

_PIXELS = 600  # more states or time steps than this are thinned
_NAMED, _NUMBERED, _COLOURS = 24, 6, 10  # ticks are most of the time that a map takes to draw
_PATHS, _BINS = 20_000, 80
_CHEAP_CELLS = 2_000_000
_GO_ON, _STOP = "#cfe2f3", "#e06666"


def policy_map(mdp: TabularMDP, policy: Any, axes: Axes | None = None) -> Figure:
    """Colour each time step and state by the likeliest action.

    Args:
        mdp: The problem.
        policy: A `Policy`, or an array of actions or probabilities, as `evaluate` takes.
        axes: Where to draw; a new figure by default.
    """
    if not isinstance(mdp, TabularMDP):
        raise ValueError("A policy map needs a TabularMDP. For a simulator, use stopping_boundary.")
    figure, axes = canvas(axes)
    actions = _actions(mdp, policy)
    used = np.unique(actions)
    if len(used) <= _COLOURS:
        colours = ListedColormap(colormaps["tab10"](np.arange(len(used))))
        _draw_states(axes, mdp, used.searchsorted(actions), colours, len(used) - 1)
        _key(axes, colours(np.arange(len(used))), [mdp.action_names[a] for a in used])
    else:
        image = _draw_states(axes, mdp, actions, colormaps["viridis"], mdp.actions - 1)
        figure.colorbar(image, ax=axes, label="index of the action")
    return figure


def stopping_boundary(
    problem: Simulator,
    policy: Policy,
    stop: int = 1,
    feature: Callable[[Tensor], Tensor] | None = None,
    axes: Axes | None = None,
) -> Figure:
    """Show where a policy stops, against time.

    A `TabularMDP` is drawn state by state. A simulator is run without stopping, and its states
    are grouped by `feature`; the line is where half of a group stops.

    Args:
        problem: A problem with a horizon and two actions.
        policy: Its policy.
        stop: The action that stops.
        feature: Maps a simulator's states [n, ...] to heights [n]; their largest entry by default.
        axes: Where to draw; a new figure by default.
    """
    space = problem.action_space
    two = isinstance(space, Discrete) and space.n == 2
    if not (isinstance(problem, Simulator) and problem.horizon and two):
        raise ValueError("A stopping boundary needs a simulator with a horizon and two actions.")
    if stop not in space:
        raise ValueError(f"stop is {stop!r}, which is not in {space}.")
    figure, axes = canvas(axes)
    if isinstance(problem, TabularMDP):
        stops = _actions(problem, policy) == stop - space.start
        _draw_states(axes, problem, stops, ListedColormap([_GO_ON, _STOP]), 1)
    else:
        check_horizon(policy.horizon, problem.horizon)
        times, heights, shares = _stopping_shares(problem, policy, stop, feature)
        colours = LinearSegmentedColormap.from_list("stopping", [_GO_ON, _STOP])
        axes.pcolormesh(times, heights, shares, cmap=colours, vmin=0, vmax=1, shading="nearest")
        if len(times) > 1 and np.nanmin(shares) < 0.5 < np.nanmax(shares):
            axes.contour(times, heights, shares, [0.5], colors="black", linewidths=1)
        axes.set(xlabel="time step", ylabel="feature" if feature else "state (largest entry)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _key(axes, [_GO_ON, _STOP], ["go on", "stop"])
    return figure


def policy_figures(problem: Any, policy: Policy) -> dict[str, Figure]:
    """The pictures that suit `problem` and are quick to draw, by name.

    A `TabularMDP` gets a map if each state can have a row of pixels. A simulator gets a boundary
    only if it names the action that stops, as `stop_action`.
    """
    if not isinstance(problem, TabularMDP):
        stop = getattr(problem, "stop_action", None)
        return {} if stop is None else {"boundary": stopping_boundary(problem, policy, stop)}
    cells = problem.states * problem.actions * min(problem.horizon or 1, _PIXELS)
    small = problem.states <= _PIXELS and cells <= _CHEAP_CELLS
    return {"policy": policy_map(problem, policy)} if small else {}


def _thinned(count: int) -> Array:
    return np.linspace(0, count - 1, min(count, _PIXELS)).round().astype(int)


def _actions(mdp: TabularMDP, policy: Any) -> Array:
    """The likeliest actions [states, times], both thinned."""
    table, states = tables_over_time(mdp, policy, True), _thinned(mdp.states)
    rows = (table(int(t))[states] for t in _thinned(mdp.horizon or 1))
    return np.stack([row if row.ndim == 1 else row.argmax(1) for row in rows], 1)


def _draw_states(axes: Axes, mdp: TabularMDP, cells: Array, colours: Any, top: int) -> Any:
    extent = (-0.5, (mdp.horizon or 1) - 0.5, -0.5, mdp.states - 0.5)
    options: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    image = axes.imshow(cells, colours, vmin=-0.5, vmax=top + 0.5, extent=extent, **options)
    axes.set(xlabel="time step" if mdp.horizon else "every time step", ylabel="state")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if mdp.horizon is None:
        axes.set_xticks([])
    locator = MaxNLocator(_NUMBERED if isinstance(mdp.state_names, range) else _NAMED, integer=True)
    ticks = np.array(locator.tick_values(0, max(mdp.states - 1, 1)), int)
    ticks = ticks[(ticks >= 0) & (ticks < mdp.states)]
    axes.set_yticks(ticks, [str(mdp.state_names[s]) for s in ticks], **PLAIN)
    return image


def _key(axes: Axes, colours: Any, names: Sequence[Any]) -> None:
    patches = [Patch(color=colour) for colour in colours]
    legend(axes, patches, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


@torch.no_grad()
def _stopping_shares(
    problem: Simulator, policy: Policy, stop: int, feature: Callable[[Tensor], Tensor] | None
) -> tuple[Array, Array, Array]:
    """Times [T], heights [B], and the share [B, T] of states that stop; NaN where none is."""
    assert problem.horizon is not None
    generator, times = seeded(0), _thinned(problem.horizon)
    state, other = problem.reset(_PATHS, generator), 2 * int(problem.action_space.start) + 1 - stop
    seen = []
    for t in range(problem.horizon):
        if t in times:
            height = feature(state) if feature else state.reshape(len(state), -1).amax(1)
            action = policy.act(problem.observe(state, t), t, problem.action_mask(state, t))
            seen.append((np.full(len(state), t), np.asarray(height, float), np.asarray(action)))
        state, _, ended = problem.step(state, torch.full((len(state),), other), t, generator)
        state = state[~ended]
        if not len(state):
            break
    when, heights, actions = map(np.concatenate, zip(*seen, strict=True))
    low, high = np.quantile(heights, [0.002, 0.998])
    edges = np.histogram_bin_edges(heights, _BINS, (low, high))
    bins = [edges, np.append(times, problem.horizon)]
    counts, stops = (
        np.histogram2d(heights, when, bins, weights=weights)[0]
        for weights in (None, actions == stop)
    )
    return times, (edges[1:] + edges[:-1]) / 2, stops / np.where(counts > 0, counts, np.nan)
