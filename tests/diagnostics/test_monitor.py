import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import dynpg_torch as dp

QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|number of training batches)"
)
SHARED_GENERATOR = torch.Generator()


def fit(module, batches, monitor=None, folder=None, **options):
    logger = TensorBoardLogger(folder, version=0, name="") if folder else False
    callbacks = [monitor] if monitor else []
    loader = None if batches is None else DataLoader(batches, batch_size=None)
    Trainer(logger=logger, callbacks=callbacks, **QUIET, **options).fit(module, loader)
    return EventAccumulator(str(folder / "version_0")).Reload() if folder else None


def last(events, name):
    return events.Scalars(f"domination/{name}")[-1].value


class Restless(LightningModule):
    """Its training step changes every kind of state that the weights could depend on."""

    def __init__(self, manual):
        super().__init__()
        self.automatic_optimization = not manual
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        self.teacher = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.mean, self.calls, self.losses = MeanMetric(), 0, []
        self.private, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def training_step(self, batch, index):
        self.calls += 1
        batch += random.random() + np.random.rand() + self.numpy.random()
        batch *= sum(torch.rand(3, generator=g) for g in (self.private, SHARED_GENERATOR))
        self.teacher.data = 0.9 * self.teacher.data + self.net[3].bias.data
        loss = (self.net(batch) - self.teacher).square().mean() * (1 + 1 / self.calls)
        self.mean.update(loss.detach())
        self.losses.append(loss.item())
        self.log("loss", loss, on_epoch=True, batch_size=8)
        if self.automatic_optimization:
            return {"loss": loss}
        if index % 2 == 0:
            self.optimizers().zero_grad()
        if index:
            self.lr_schedulers().step()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def configure_optimizers(self):
        optimizer = dp.HeavyBall(self.net.parameters(), 0.01)
        return [optimizer], [{"scheduler": dp.PowerDecay(optimizer, 0.6), "interval": "step"}]


@pytest.mark.parametrize(
    ("manual", "options"),
    [(False, {"accumulate_grad_batches": 2}), (False, {"precision": "bf16-mixed"}), (True, {})],
)
def test_training_is_bit_identical(manual, options):
    def run(monitor):
        for seed in (torch.manual_seed, random.seed, np.random.seed, SHARED_GENERATOR.manual_seed):
            seed(0)
        module = Restless(manual)
        fit(module, list(torch.randn(10, 8, 3)), monitor, max_epochs=2, **options)
        weights = {name: value.tolist() for name, value in module.state_dict().items()}
        return weights, module.losses, module.mean.compute(), torch.rand(1)

    monitor = dp.GradientDominationMonitor(every_n_steps=3)
    assert run(monitor) == run(None)
    assert len(monitor._fit.observations().loss) == 7


class Quartic(LightningModule):
    """Each batch is the noise on its gradient."""

    def __init__(self, lr=0.02):
        super().__init__()
        self.x, self.lr = nn.Parameter(torch.ones(20, dtype=torch.float64)), lr

    def training_step(self, noise):
        return (self.x**4).sum() + 2 + noise @ (self.x - self.x.detach())

    def configure_optimizers(self):
        return torch.optim.SGD([self.x], self.lr)


def test_logs_the_theory_of_a_quartic_to_tensorboard(tmp_path):
    monitor = dp.GradientDominationMonitor()
    events = fit(Quartic(), [torch.zeros(20).double()] * 300, monitor, tmp_path, max_epochs=1)
    assert monitor.estimates[0].beta == pytest.approx(0.75, abs=0.005)
    expected = {"beta": 0.75, "level": 2, "step_exponent": 0.75, "predicted_rate": 0.5}
    expected["smoothness"] = (4 - 4 * 0.92**3) / 0.08
    assert {name: last(events, name) for name in expected} == pytest.approx(expected, abs=0.01)
    assert last(events, "observed_rate") == pytest.approx(2, abs=0.3)
    assert events.Images("domination/fit")[-1].width == 400


def test_minibatch_noise_does_not_bias_the_gradient_norm(tmp_path):
    noise = 3 * torch.randn(300, 20, generator=torch.Generator().manual_seed(0)).double()
    monitor = dp.GradientDominationMonitor(every_n_steps=2)
    events = fit(Quartic(lr=0), list(noise), monitor, tmp_path, max_epochs=1)
    squares = [event.value for event in events.Scalars("domination/squared_gradient")]
    assert np.mean(squares) == pytest.approx(20 * 4**2, abs=25)  # the naive mean is 500
    assert last(events, "noise_C") + 320 * (last(events, "noise_B") - 1) == pytest.approx(
        180, rel=0.1
    )
    assert monitor.estimates[0].beta is None
    assert "domination/beta" not in events.Tags()["scalars"]


def test_a_module_that_cannot_be_copied_still_trains():
    module, monitor = Quartic(), dp.GradientDominationMonitor()
    module.stream = (i for i in range(3))
    with pytest.warns(UserWarning, match="cannot be replayed"):
        fit(module, [torch.zeros(20).double()] * 3, monitor, max_epochs=1)
    assert module.x.max() < 1
    assert "cannot be replayed" in monitor.estimates[0].reason


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1)

    def training_step(self, batch, index):
        return F.mse_loss(self.layer(batch), batch.sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

    def train_dataloader(self):
        return DataLoader(torch.randn(320, 3, generator=torch.Generator().manual_seed(0)), 8)


def test_two_ranks_train_as_they_would_without_it(tmp_path):
    plain, watched = Regression(), Regression()
    options = {"max_epochs": 1, "devices": 2, "strategy": "ddp_fork", "default_root_dir": tmp_path}
    fit(plain, None, **options)
    events = fit(watched, None, dp.GradientDominationMonitor(2), tmp_path, **options)
    assert watched.layer.weight.equal(plain.layer.weight)
    assert last(events, "smoothness") > 1


def two_step_problem():
    rewards = np.array([[1.0, 0.0, 0.2], [0.0, 0.5, 1.0]])
    return dp.TabularMDP(np.full((2, 3, 2), 0.5), rewards, horizon=2, layout="SAS")


def test_fits_each_stage_of_dynpg_along_its_path(tmp_path):
    plain, watched = (dp.DynPG(two_step_problem(), preset="paper", steps=5000) for _ in range(2))
    monitor = dp.GradientDominationMonitor()
    fit(plain, None)
    events = fit(watched, None, monitor, tmp_path)
    for stage in (0, 1):
        assert last(events, f"stage_{stage}/beta") == pytest.approx(1, abs=0.03)
        assert events.Images(f"domination/stage_{stage}/fit")
    assert all(map(torch.equal, plain.state_dict().values(), watched.state_dict().values()))


def test_probes_each_stage_on_request():
    monitor = dp.GradientDominationMonitor(probe_stages=True)
    fit(dp.DynPG(two_step_problem()), None, monitor)
    assert [fit.beta for fit in monitor.estimates.values()] == pytest.approx([1, 1], abs=0.03)
    with pytest.raises(ValueError, match="probe_stages"):
        fit(Regression(), None, monitor, max_epochs=1)
