"""The quick forms of the experiments on simulators."""


def test_neural_methods_keep_to_the_budget_and_near_the_optimum(quick):
    runs = quick("neural")["runs"]
    assert len(runs) == 8
    assert all(0 < run["env_steps"] <= run["budget"] and 0 <= run["gap"] < 25 for run in runs)
    assert all(run["gap"] < 2 for run in runs if run["method"] in ("DynPG", "DynAC"))


def test_the_quick_results_are_near_their_answers(quick):
    rows = quick("results")
    assert len(rows) == 3 and all(-1 < runs[0]["shortfall"] < 3 for runs in rows.values())
