import numpy as np
import pytest


def exact_mean_square(momentum, steps):
    """E x^2 for p = 2, where (x, previous x) moves linearly."""
    moments = np.full((2, 2), 4 + 1 / 12)
    for n in range(1, steps):
        move = np.array([[1 - 0.4 / n + momentum, -momentum], [1, 0]])
        moments = move @ moments @ move.T + np.diag([(0.2 / n) ** 2, 0])
    return moments[0, 0]


def test_quick_form(quick):
    results = quick("monomials")
    powers = results["powers"]
    slopes = [found["theory_slope"] for found in powers.values()]
    assert slopes == pytest.approx([-1, -0.6, -3 / 7, -0.375])
    assert powers["2"]["SGD"]["slope"] == pytest.approx(-0.8, abs=0.02)
    for name, momentum in (("SGD", 0), ("heavy ball", 0.5)):
        expected = exact_mean_square(momentum, results["steps"])
        assert powers["2"][name]["final_mean_loss"] == pytest.approx(expected, rel=0.35)
        for power in ("6", "12"):
            assert powers[power][name]["slope"] == pytest.approx(
                powers[power]["theory_slope"], abs=0.1
            )
