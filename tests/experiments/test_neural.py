"""The quick forms of the experiments on simulators."""

import json

from experiments.__main__ import main


def test_neural_methods_keep_to_the_budget_and_near_the_optimum(tmp_path):
    main(["neural", "--quick", "--out", str(tmp_path)])
    runs = json.loads((tmp_path / "neural.json").read_text())["runs"]
    assert len(runs) == 8 and (tmp_path / "neural.png").exists()
    assert all(0 < run["env_steps"] <= run["budget"] and 0 <= run["gap"] < 25 for run in runs)
    assert all(run["gap"] < 2 for run in runs if run["method"] in ("DynPG", "DynAC"))


def test_the_quick_results_are_near_their_answers(tmp_path):
    main(["results", "--quick", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "results.json").read_text())
    assert len(rows) == 3 and all(-1 < runs[0]["shortfall"] < 3 for runs in rows.values())
