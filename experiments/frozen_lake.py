"""DynPG on FrozenLake8x8-v1: its value by stage, and its policy early and late in an episode."""

from typing import Any

import gymnasium
import numpy as np
from matplotlib.figure import Figure

import dynpg_torch as dp
from experiments.training import fit

ARROWS = "←↓→↑"
LATE = 30  # steps left in the second map


def draw_lake(axes: Any, tiles: np.ndarray, q: np.ndarray, actions: Any, earlier: Any) -> Any:
    """Shade cells by their value, and colour the arrows that beat the `earlier` ones."""
    states = np.arange(len(q))
    values, ice = q[states, actions], np.isin(tiles.ravel(), [b"S", b"F"])
    shades = np.where(ice, values, np.nan).reshape(tiles.shape)
    image = axes.imshow(shades, "Blues", vmin=0, vmax=1.6)
    for state, (row, column) in enumerate(np.ndindex(tiles.shape)):
        if ice[state]:
            changed = values[state] > q[state, earlier[state]] + 1e-9
            style = {"color": "#d62000" if changed else "black", "fontsize": 15}
            axes.text(column, row, ARROWS[actions[state]], ha="center", va="center", **style)
        elif tiles[row, column] == b"H":
            axes.plot(column, row, "o", color="#444444", markersize=15)
        else:
            axes.plot(column, row, "*", color="gold", markeredgecolor="black", markersize=19)
    axes.set(xticks=[], yticks=[])
    return image


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Train with the defaults. That is quick already."""
    env: Any = gymnasium.make("FrozenLake8x8-v1")
    mdp = dp.TabularMDP.from_gymnasium(env)
    model, optimum = fit(dp.DynPG(mdp)), dp.solve(mdp).value
    stages, values = (model.run_curves[name][0] for name in ("stage", "value"))

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    curve, *lakes = figure.subplots(1, 3, width_ratios=(1.25, 1, 1))
    curve.axhline(optimum, color="gray", linestyle=":", label=f"optimum: {optimum:.4f}")
    curve.plot(stages, values, ".-", label=f"DynPG: {values[-1]:.4f}")
    curve.set(
        title="Chance of reaching the goal", xlabel="stages trained (steps left)", ylim=(0, 1)
    )
    curve.legend(loc="lower right")

    tables = np.stack([dp.exact.policy_table(mdp, model.policy, t) for t in range(mdp.horizon)])
    q, actions = dp.exact.regularised_values(mdp, tables)[0], tables.argmax(2)
    for axes, t in zip(lakes, (0, mdp.horizon - LATE), strict=True):
        image = draw_lake(axes, env.unwrapped.desc, q[t], actions[t], actions[0])
        axes.set_title(f"Policy with {mdp.horizon - t} steps left")
    lakes[0].set_xlabel("start top left; discs are holes")
    lakes[1].set_xlabel("red: changed as time runs out")
    bar = figure.colorbar(image, ax=lakes, label="chance from the cell", shrink=0.9)
    bar.ax.set_ylim(0, 1)
    return {"optimum": optimum, "stages": stages, "values": values}, figure
