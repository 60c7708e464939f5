import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dynpg_torch.diagnostics import Finding, check_analyticity, operations

DATA = torch.linspace(-1, 1, 24).reshape(2, 3, 4)


def check(function):
    layer = nn.Linear(4, 4)
    return check_analyticity(lambda: function(layer(DATA)).sum(), layer)


def written_through_a_view(h):
    h[0].relu_()
    return h


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (F.relu, "relu"),
        (nn.ELU(), "elu"),
        (F.selu, "elu"),
        (nn.LeakyReLU(inplace=True), "leaky_relu"),
        (nn.MaxPool2d(2), "max_pool2d_with_indices"),
        (lambda h: F.max_pool1d(h, 2), "max_pool2d_with_indices"),
        (lambda h: h.clamp(-1, 1), "clamp"),
        (abs, "abs"),
        (lambda h: F.l1_loss(h, DATA), "abs"),
        (lambda h: F.huber_loss(h, DATA), "huber_loss"),
        (lambda h: h * (h > 0), "gt"),
        (lambda h: h if h.sum() < 0 else -h, "lt"),
        (lambda h: h.norm(1), "linalg_vector_norm"),
        (lambda h: h + h.long(), "to_copy"),
        (written_through_a_view, "relu"),
        (lambda h: nn.RNN(4, 2, nonlinearity="relu")(h)[0], "relu"),
    ],
)
def test_names_the_non_analytic_operation(function, operation):
    report = check(function)
    assert report.analytic is False
    assert [(f.kind, f.operation) for f in report.findings] == [("non-analytic", operation)]


@pytest.mark.parametrize(
    "function",
    [
        nn.Sequential(nn.Tanh(), nn.GELU(), nn.SiLU(), nn.Softplus(), nn.Sigmoid(), nn.Dropout()),
        nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.LayerNorm(4), nn.AvgPool1d(2)),
        nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
        lambda h: nn.LSTM(4, 2)(h)[0] + nn.GRU(4, 2)(h)[0],
        lambda h: F.cross_entropy(h[0], torch.tensor([0, 1, 2])) + F.mse_loss(h, DATA) ** 2,
        lambda h: torch.distributions.Normal(h, h.exp()).log_prob(DATA),
        lambda h: torch.distributions.Categorical(logits=h).log_prob(torch.tensor(1)),
        lambda h: h * DATA.abs().clamp(max=0.5) + torch.where(DATA > 0, h, 0),  # kinks in the data
        lambda h: (h.argmax(), h)[1],  # on the side
    ],
)
def test_passes_analytic_losses(function):
    report = check(function)
    assert report.findings == ()
    assert report.analytic is True


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(abs(x.numpy()))


@pytest.mark.parametrize(
    ("function", "kind", "operation"),
    [
        (torch.special.i0e, "unknown", "special_i0e"),
        (Opaque.apply, "unknown", "Opaque"),
        (lambda h: h / h.sum().item(), "unknown", "item"),
        (lambda h: (h**2).sqrt(), "singular", "sqrt"),
        (lambda h: (h**2) ** 1.5, "singular", "pow"),
    ],
)
def test_does_not_vouch_for_what_it_cannot_know(function, kind, operation):
    report = check(function)
    assert report.findings == (Finding(kind, operation, "loss_fn"),)
    assert report.analytic is None


def test_names_the_submodule_and_leaves_its_buffers_alone():
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Sequential(nn.ReLU()))
    report = check_analyticity(lambda: network(DATA).mean().abs(), network)
    assert str(report) == "non-analytic: abs in loss_fn\nnon-analytic: relu in 2.0 (ReLU)"
    assert network[1].num_batches_tracked == 0
    assert not network[1].running_mean.any()


def test_the_tables_hold_real_operations_once_each():
    tables = operations.SHAPE_ONLY, operations.ANALYTIC, operations.SINGULAR
    names = [name for table in (*tables, operations.NON_ANALYTIC) for name in table]
    assert len(names) == len(set(names))
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []
