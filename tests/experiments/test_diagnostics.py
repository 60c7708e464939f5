import pytest

from experiments import diagnostics


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
def test_quick_form():
    results, _ = diagnostics.run(quick=True)
    assert max(results["worst_error"].values()) < 0.03
    assert all(found["covered"] == found["trials"] for found in results["coverage"].values())
    assert results["monitor"]["width 32"]["identical"]
    assert results["large_network"]["beta"] == pytest.approx(0.5, abs=0.01)
