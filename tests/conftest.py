import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import dynpg_torch as dp

# Test processes run side by side, and spinning threads would starve each other.
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def fit():
    """Train a model quietly and return it."""
    from experiments.training import fit

    return fit


@pytest.fixture(scope="session")
def random_mdp():
    """Make a seeded dense model with rewards in [0, 1]; `masked` bans some actions."""

    def make(seed=0, states=5, actions=3, masked=False, **options):
        rng = np.random.default_rng(seed)
        transitions = rng.dirichlet(np.full(states, 0.5), (states, actions))
        if masked:
            mask = rng.random((states, actions)) < 0.6
            mask[np.arange(states), rng.integers(actions, size=states)] = True
            options["action_mask"] = mask
        return dp.TabularMDP(transitions, rng.random((states, actions)), layout="SAS", **options)

    return make
