def test_quick_form(quick):
    for row in quick("control").values():
        assert row["median"] >= row["target"]
        assert all(run["env_steps"] <= row["budget"] for run in row["runs"])
