"""Checkpoints that a release wrote still open whole, and train on.

Run this file to write the files of a new format version. Those of a released one never change.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import dynpg_torch as dp
from dynpg_torch.algorithms.checkpoints import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOREST = (
    [[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1.0, 0, 0]] * 3],
    [[0, 0], [0, 1], [4, 2]],
)
PROBLEMS = {
    "finite": lambda: dp.TabularMDP(*FOREST, horizon=4),
    "discounted": lambda: dp.TabularMDP(*FOREST, discount=0.8),
    "put": lambda: dp.catalogue.BermudanPut(maturity=0.08),
    "lake": lambda: dp.GymnasiumProblem("FrozenLake-v1", horizon=8),
    "pole": lambda: dp.GymnasiumProblem("CartPole-v1"),
    "short pole": lambda: dp.GymnasiumProblem("CartPole-v1", horizon=12),
}
NETWORK = {"policy": "mlp", "hidden": [4]}
SAMPLED = {"gradient": "sampled", "max_env_steps": 3000}
RUNS = {
    "greedy": ("DynPG", "finite", {}),
    "growing": ("DynPG", "discounted", {}),
    "paper": ("DynPG", "finite", {"preset": "paper", "steps": 100}),
    "fitted": ("DynPG", "finite", NETWORK),
    "ascent": ("SimPG", "finite", {"preset": "paper", "steps": 500}),
    "mirror": ("HPMD", "discounted", {}),
    "mirror_network": ("HPMD", "discounted", {"steps": 20, **NETWORK}),
    "sampled_mirror": ("HPMD", "discounted", SAMPLED),
    "sampled_table": ("DynPG", "finite", {"runs": 2, **SAMPLED}),
    "stochastic_table": ("PG", "discounted", {"gradient": "sampled", "lr": 0.1, "steps": 100_000}),
    "passes": ("DynPG", "put", {**NETWORK, **SAMPLED}),
    "critic": ("DynAC", "discounted", {**NETWORK, **SAMPLED}),
    "stepped": ("DynPG", "put", {"update": "gradient", **NETWORK, **SAMPLED}),
    "episodes": ("SimPG", "put", {**NETWORK, **SAMPLED}),
    "replay_table": ("DynAC", "lake", SAMPLED),
    "replay_network": ("DynAC", "pole", {**NETWORK, **SAMPLED}),
    "rolled_in": ("DynPG", "short pole", {**NETWORK, **SAMPLED}),
    "whole_episodes": ("SimPG", "short pole", {**NETWORK, **SAMPLED}),
}


def summary(model, obs):
    t = model.policy.horizon and model.policy.horizon - 1
    counts = [model.stage, model.gradient_steps, model.env_steps, len(model.history)]
    return [*model.policy(np.array(obs), t).probs.flatten().tolist(), *counts]


@pytest.mark.parametrize("run", RUNS)
def test_a_version_1_checkpoint_opens_and_trains_on(run, fit):
    algorithm, problem, _ = RUNS[run]
    folder = FIXTURES / "checkpoints_v1"
    recorded = json.loads((folder / "summaries.json").read_text())[run]
    load = getattr(dp, algorithm).load_from_checkpoint
    model = load(folder / f"{run}.ckpt", problem=PROBLEMS[problem]())
    assert summary(model, recorded["obs"]) == pytest.approx(recorded["summary"], abs=1e-4)
    chunks = model.learner.chunks
    assert fit(model, max_steps=2).learner.chunks > chunks


def write():
    from experiments.training import fit

    folder, summaries = FIXTURES / f"checkpoints_v{FORMAT_VERSION}", {}
    folder.mkdir()
    for run, (algorithm, name, options) in RUNS.items():
        problem = PROBLEMS[name]()
        model = fit(getattr(dp, algorithm)(problem, **options), max_steps=1)
        model.trainer.save_checkpoint(folder / f"{run}.ckpt", weights_only=False)
        problem.observation_space.seed(0)
        obs = np.array([problem.observation_space.sample() for _ in range(4)]).tolist()
        summaries[run] = {"obs": obs, "summary": summary(model, obs)}
    (folder / "summaries.json").write_text(json.dumps(summaries))


if __name__ == "__main__":
    torch.set_num_threads(1)
    write()
