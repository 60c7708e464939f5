import io

import numpy as np
import pytest
import torch
from lightning import Trainer
from matplotlib import _pylab_helpers
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dynpg_torch as dp

NAMES = ["$\\notacommand$", "_from $1 to $2"]


def texts(figure):
    """The legend and the tick labels, after drawing for real."""
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    axes = figure.axes[0]
    labels = [*axes.get_legend().get_texts(), *axes.get_yticklabels()]
    return [label.get_text() for label in labels if not label.get_parse_math()]


def test_the_line_is_the_median_and_the_band_holds_the_quantiles():
    gaps = np.arange(1.0, 12)[:, None] / [1, 2, 4]
    axes = dp.plots.convergence({"a": {"gap": gaps, "gradient_steps": [1, 2, 3]}}).axes[0]
    assert axes.lines[0].get_ydata() == pytest.approx([6, 3, 1.5])
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {2, 1, 0.5, 10, 5, 2.5}
    assert axes.get_yscale() == "log" and not _pylab_helpers.Gcf.get_num_fig_managers()


def test_runs_with_their_own_steps_are_compared_at_equal_steps():
    curves = {"value": [[0, 2, 4], [0, 10, 20]], "env_steps": [[0, 1, 3], [0, 2, 3]]}
    (line,) = dp.plots.convergence([curves], "value", "env_steps").axes[0].lines
    assert line.get_xydata().tolist() == [[0, 0], [1, 1], [2, 6], [3, 12]]


@pytest.mark.filterwarnings("error")
def test_models_are_drawn_under_their_names_even_with_no_gap_left(fit):
    mdp = dp.catalogue.dice()
    models = [fit(dp.DynPG(mdp)), fit(dp.SimPG(mdp, runs=3, steps=50))]
    assert texts(dp.plots.convergence(models)) == ["DynPG", "SimPG"]
    assert texts(dp.plots.convergence({NAMES[0]: {"gap": [0, 0], "gradient_steps": [0, 1]}}))
    with pytest.raises(ValueError, match="Train it first"):
        dp.plots.convergence(dp.DynPG(mdp))
    with pytest.raises(ValueError, match="It has: .*value"):
        dp.plots.convergence(models, y="loss")


def test_names_stay_text():
    options = {"layout": "SAS", "state_names": NAMES, "action_names": NAMES}
    mdp = dp.TabularMDP(np.full((2, 2, 2), 0.5), np.eye(2), horizon=2, **options)
    assert texts(dp.plots.policy_map(mdp, dp.solve(mdp).policy)) == NAMES * 2
    curves = {"gap": [2, 1], "gradient_steps": [1, 2]}
    assert texts(dp.plots.convergence(dict.fromkeys(NAMES, curves))) == NAMES


def test_the_dice_boundary_falls_as_throws_run_out():
    mdp, axes = dp.catalogue.dice(), Figure().subplots()
    assert dp.plots.stopping_boundary(mdp, dp.solve(mdp).policy, axes=axes) is axes.figure
    assert (axes.images[0].get_array().argmax(0) + 1).tolist() == [5, 5, 5, 4, 1]


def test_a_large_map_is_thinned():
    mdp = dp.catalogue.garnet(2000, actions=12, horizon=3)
    image = dp.plots.policy_map(mdp, dp.solve(mdp).policy).axes[0].images[0]
    assert image.get_array().shape == (600, 3)


def test_a_simulators_boundary_is_where_the_policy_switches():
    class Threshold(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.level = torch.nn.Parameter(torch.tensor(34.0))

        def forward(self, x, t):
            return torch.cat([x - self.level, self.level - x], 1)

    put = dp.catalogue.BermudanPut(maturity=0.2)
    figure = dp.plots.stopping_boundary(put, dp.policies.make_policy(put, Threshold()))
    assert figure.axes[0].collections[1].get_paths()[0].vertices[:, 1] == pytest.approx(34, abs=0.2)
    with pytest.raises(ValueError, match="two actions"):
        dp.plots.stopping_boundary(dp.catalogue.gridworld(horizon=3), None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "states", "options", "pictures"),
    [
        ("DynPG", 20, {}, ["policy"]),
        ("HPMD", 20, {}, ["policy"]),
        ("PG", 20, {"runs": 3}, ["policy", "runs"]),
        ("DynPG", 601, {}, []),
    ],
)
def test_small_models_are_drawn_in_tensorboard(name, states, options, pictures):
    trainer = Trainer(accelerator="cpu", enable_checkpointing=False)
    trainer.fit(getattr(dp, name)(dp.catalogue.garnet(states), **options))
    assert sorted(EventAccumulator(trainer.logger.log_dir).Reload().Tags()["images"]) == pictures
