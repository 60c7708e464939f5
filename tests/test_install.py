"""The package as users get it: installed outside the checkout, with no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import dynpg_torch as dp

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """Just what the Dockerfile copies, so that its list is tested too."""
    folder = tmp_path / "source"
    shutil.copytree(
        ROOT / "dynpg_torch", folder / "dynpg_torch", ignore=shutil.ignore_patterns("__pycache__")
    )
    for line in (ROOT / "docker" / "Dockerfile").read_text().splitlines():
        if line.startswith("COPY") and line.endswith(" ./"):
            for name in line.split()[1:-1]:
                shutil.copy(ROOT / name, folder)
    return folder


def install(requirement):
    site = Path("site").resolve()
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement)
    return site


def check_main_job(site, **variables):
    """Run the installed command, on this environment's other packages."""
    kept = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    env = kept | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1", **variables}
    home = run(sys.executable, "-B", "-c", "import dynpg_torch as d; print(d.__file__)", env=env)
    assert Path(home.stdout.strip()).is_relative_to(site)
    run(site / "bin" / "dynpg", "fit", "FrozenLake8x8-v1", "--out", "run", env=env)
    problem = dp.TabularMDP.from_gymnasium("FrozenLake8x8-v1")
    value = dp.evaluate(problem, dp.load_policy("run/policy.safetensors")).value
    assert value == pytest.approx(0.913220, abs=1e-4)
    assert list(Path("run").rglob("events.out.tfevents.*"))


def test_a_wheel_runs_the_main_job_with_nowhere_to_cache(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", source)
    site = install(*Path("dist").glob("*.whl"))
    assert (site / "dynpg_torch" / "py.typed").exists()
    # Root ignores permissions, but nobody can make a folder where a file is.
    for package in site.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    Path("home").touch()
    before = {path: path.stat().st_mtime_ns for path in site.rglob("*")}
    check_main_job(site, HOME=str(Path("home").resolve()))
    assert {path: path.stat().st_mtime_ns for path in site.rglob("*")} == before


def test_a_git_url_runs_the_main_job(source):
    # Without the user's settings, or the variables that a git hook passes down.
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    shutil.copy(ROOT / ".gitignore", source)
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run("git", "-c", "user.name=test", "-c", "user.email=", *command, cwd=source, env=env)
    check_main_job(install(f"git+{source.as_uri()}"))


def test_containers_drop_root_and_listen_on_localhost_only():
    services = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    assert "\nUSER 1000:1000\n" in (ROOT / "docker" / "Dockerfile").read_text()
