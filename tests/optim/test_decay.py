import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynpg_torch.optim import HeavyBall, PowerDecay, best_step_exponent, convergence_rate


@pytest.mark.parametrize(
    ("beta", "exponent", "rate"), [(0.5, 1, 1), (0.75, 0.75, 0.5), (1, 2 / 3, 1 / 3)]
)
def test_published_exponents_and_rates(beta, exponent, rate):
    assert best_step_exponent(beta) == pytest.approx(exponent)
    assert convergence_rate(beta) == pytest.approx(rate)


@given(st.floats(0.501, 1), st.floats(0.5, 1))
def test_no_exponent_beats_the_best(beta, exponent):
    assert convergence_rate(beta, exponent) <= convergence_rate(beta) + 1e-12


def test_refuses_values_outside_the_theorems():
    with pytest.raises(ValueError, match="beta"):
        best_step_exponent(0.3)
    with pytest.raises(ValueError, match="exponents"):
        convergence_rate(0.75, 0.2)
    with pytest.raises(ValueError, match="exponent"):
        PowerDecay(HeavyBall([torch.zeros(1, requires_grad=True)], lr=1), -0.5)
