import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import dynpg_torch as dp
from dynpg_torch.cli import main

CONFIGS = sorted((Path(__file__).parents[2] / "experiments/configs").glob("*.yaml"))
OWN = """
import dynpg_torch as dp
lake = dp.TabularMDP.from_gymnasium("FrozenLake-v1")
def broken():
    return 1 / 0
"""


@pytest.fixture
def dynpg(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


def test_the_main_job(dynpg):
    out, folder = dynpg("fit FrozenLake8x8-v1"), Path("runs/FrozenLake8x8-v1-DynPG")
    assert "Value 0.9132, optimum 0.9132" in out
    assert f"tensorboard --logdir {folder}" in out
    assert list(folder.glob("events.out.tfevents.*"))
    assert "Value 0.9132" in dynpg(f"evaluate {folder}")
    assert "Value 0.9132" in dynpg(f"evaluate {folder}/policy.safetensors FrozenLake8x8-v1")
    assert f"{folder}-2" in dynpg(f"fit --config {folder}/config.yaml")
    assert "already holds a run" in dynpg(f"fit Taxi-v4 --out {folder}", 1)


def test_solve_and_export(dynpg):
    assert "Optimal value -13.0000" in dynpg(
        "solve CliffWalking-v1 --horizon 100 --out p.safetensors"
    )
    dynpg("export p.safetensors p.pt2")
    action = torch.export.load("p.pt2").module()(torch.tensor([36]), torch.tensor([87]))
    assert action.tolist() == [0]
    assert "state 0: value 1.0000" in dynpg(
        "solve FrozenLake-v1 --param is_slippery=false --horizon 6"
    )


def test_a_run_is_exported_after_its_problem_has_gone(dynpg):
    dp.catalogue.dice().to_npz("dice.npz")
    dynpg("fit dice.npz --out run")
    Path("dice.npz").unlink()
    assert "add --mask or --no-mask" in dynpg("export run p.pt2", 1)
    dynpg("export run p.pt2 --no-mask")
    stops = torch.export.load("p.pt2").module()(torch.arange(6), torch.zeros(6, dtype=int))
    assert stops.tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(("discount", "algorithm"), [(0.99, "DynPG"), (0.999, "DynAC")])
def test_a_long_look_ahead_gets_a_critic(dynpg, discount, algorithm):
    out = dynpg(f"fit lost-sales --discount {discount} --max-env-steps 2000 --set steps=2")
    assert f"Training {algorithm} on" in out


def test_a_simulators_bad_discount_is_named(dynpg):
    source = "import dynpg_torch as dp\nsales = dp.catalogue.LostSales()\nsales.discount = None"
    Path("undiscounted.py").write_text(source)
    assert "discount is None; give a number" in dynpg("fit undiscounted.py:sales", 1)


def test_plan(dynpg):
    assert "420,000" in dynpg("plan dice --epsilon 0.12")


def test_a_stopped_run_resumes_to_the_same_policy(dynpg):
    start = "fit dice --preset paper --epsilon 5e0"
    dynpg(f"{start} --out whole")
    dynpg(f"{start} --out part --trainer max_steps=7")
    assert "Resuming DynPG" in dynpg("fit --resume part --trainer max_steps=-1")
    whole, part = (dp.load_policy(f"{run}/policy.safetensors") for run in ("whole", "part"))
    torch.testing.assert_close(whole.state_dict(), part.state_dict(), rtol=0, atol=0)
    before = Path("part/config.yaml").read_text()
    assert "another problem" in dynpg("fit Taxi-v4 --out part --resume", 1)
    assert Path("part/config.yaml").read_text() == before


def test_a_users_module_and_network(dynpg):
    Path("own_problems.py").write_text(OWN)
    network = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 16, "out_features": 4}}
    model = {
        "class_path": "DynPG",
        "init_args": {"problem": "own_problems:lake", "policy": network},
    }
    Path("c.yaml").write_text(yaml.safe_dump({"model": model}))
    trained = dynpg("fit --config c.yaml --horizon 10 --out run").splitlines()[1]
    assert "optimum 0.0414" in trained
    assert dynpg("evaluate run").strip() == trained
    assert "ZeroDivisionError" in dynpg("fit own_problems.py:broken", 1)


def test_an_environment_without_a_model_gets_dynac(dynpg):
    assert "Training DynAC on CartPole-v1" in dynpg("fit CartPole-v1 --max-env-steps 300")


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_the_shipped_configs_train(config, dynpg):
    small = "--max-env-steps 20000" if config.stem == "max_call" else ""
    dynpg(f"fit --config {config} --out run {small}")
    assert dp.load_policy("run/policy.safetensors").horizon > 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("fit", "Name a problem"),
        ("fit lake", "no problem 'lake'"),
        ("fit Nowhere-v0", "cannot make"),
        ("fit CliffWalking-v1", "no time limit"),
        ("fit dice --algorithm PPO", "invalid choice"),
        ("fit dice --algorithm pg", "use SimPG or DynPG"),
        ("fit dice --epsilon -1", "above 0"),
        ("fit dice --param sides_typo=3", "It takes"),
        ("fit dice --set speed=3", "no setting 'speed'"),
        ("fit dice --trainer speed=3", "unexpected keyword"),
        ("fit dice --set speed", "NAME=VALUE"),
        ("fit missing:problem", "Cannot import"),
        ("fit --config missing.yaml", "missing.yaml"),
        ("fit --config bad.yaml", "not valid YAML"),
        ("fit --resume nowhere", "no run to resume"),
        ("solve missing.csv --discount 0.9", "missing.csv"),
        ("solve max-call", "no tabular model"),
        ("solve dice --out p.txt", "must end in"),
        ("evaluate nowhere", "no run's folder"),
        ("evaluate bad.yaml dice", "bad.yaml"),
    ],
)
def test_a_mistake_prints_one_line_and_leaves_nothing(line, cause, dynpg):
    Path("bad.yaml").write_text("model: [")
    usage = cause in ("required", "invalid choice", "NAME=VALUE")
    (message,) = dynpg(line, 2 if usage else 1).splitlines()
    assert cause in message
    assert not Path("runs").exists()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "dynpg_torch", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "evaluate" in done.stdout
    assert not loaded & {"torch", "numpy", "lightning"}


def test_a_run_of_hours_warns_in_one_line(capsys):
    assert main(["fit", "Taxi-v4", "--preset", "paper", "--trainer", "max_steps=1"]) == 0
    printed = capsys.readouterr()
    assert printed.err.startswith("dynpg: warning: This run will take about")
    assert "Cut short" in printed.out
