import numpy as np
import pytest


def test_frozen_lake(quick):
    results = quick("frozen_lake")
    assert results["stages"][-1] == 200 and (np.diff(results["values"]) >= 0).all()
    assert [results["values"][-1], results["optimum"]] == pytest.approx([0.913220] * 2, abs=1e-6)


def test_dice(quick):
    results = quick("dice")
    assert [row["steps"] for row in results["DynPG"]] == [10080, 50400, 100800, 201600, 420000]
    gaps = [row["largest_gap"] for row in results["DynPG"]]
    assert gaps == pytest.approx([0.26058, 0.045919, 0.022072, 0.010769, 0.0050919], rel=1e-4)
    assert results["SimPG_steps"] == 213_241
    assert results["end_slope"] == pytest.approx(-1, abs=0.06)
    steps = results["by_horizon"]["steps"]
    ratios = np.divide(steps["SimPG"], steps["DynPG"])
    assert ratios[0] > 1 and (np.diff(ratios) > 0).all()
    # At horizon 5 the mean gap passes 0.1 between the table's first two columns.
    assert 10_080 < steps["DynPG"][-1] < 50_400


def test_hpmd(quick):
    results = quick("hpmd")
    hpmd, plain, sampled = (
        {name: np.array(rows) for name, rows in curves.items()}
        for curves in results["curves"].values()
    )
    assert (hpmd["gap"] <= np.array(results["bound"])[hpmd["iteration"]]).all()
    # Superlinear: each step gains a larger factor than the last.
    assert (np.diff(np.log(hpmd["gap"][0, 3:12]), 2) < 0).all()
    assert hpmd["suboptimal_mass"][0, -1] == plain["suboptimal_mass"][0, -1] == 0
    assert hpmd["least_optimal_mass"][0, -1] == pytest.approx(0.5, abs=1e-3)
    assert plain["least_optimal_mass"][0, -1] < 0.25
    assert sampled["gap"][0, -1] != sampled["gap"][1, -1]
    assert (sampled["gap"][:, -1] < sampled["gap"][:, 0] / 100).all()


@pytest.mark.filterwarnings("error")
def test_stall(quick):
    results = quick("stall")
    theorem, large, dynpg, default = results["steps"].values()
    assert len(theorem) == 2 and dynpg[2] < results["limit"]
    assert large[2] / large[1] > 3 * dynpg[2] / dynpg[1]
    assert max(default) < 20
    least = results["least_advancing"]
    assert (np.diff(least) < 0).all() and least[-1] < 1e-3


def test_local_rates(quick):
    cases = list(quick("local_rates")["cases"].values())
    assert [case["theory_slope"] for case in cases] == pytest.approx([-1 / 3, -0.8, -1 / 3])
    for case in cases:
        assert case["first_gap"] == pytest.approx(case["radius"] / 2, rel=0.1)
        assert case["share_that_stayed"] >= 0.9
        assert case["slope"] == pytest.approx(case["theory_slope"], abs=0.1)


def test_runs(quick):
    results = quick("runs")
    for name, algorithms in results["defaults"].items():
        assert len(algorithms) == 2
        for found in algorithms.values():
            assert found["worst_gap"] < (1e-2 if "gridworld" in name else 1e-3)
    assert all(list(seconds) == ["1", "100"] for seconds in results["cpu_seconds"].values())
