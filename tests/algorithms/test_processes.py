"""Runs that span processes: killed ones, and those with two ranks."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("kind", ["tabular", "simulator"])
def test_a_run_killed_twenty_times_ends_bit_identical(kind):
    assert run(HERE / "killed_run.py", kind, "20").split() == ["identical"]


def test_two_ranks_share_the_sampling_agree_and_resume_exactly():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ("--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}")
    run("-m", "torch.distributed.run", "--nproc-per-node=2", *address, HERE / "two_ranks.py")
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    for name, (whole, resumed, own, total) in first.items():
        for other in (resumed, *second[name][:2]):
            torch.testing.assert_close(whole, other, rtol=0, atol=0, msg=name)
        assert total <= 40_000
        if own:
            assert 0.4 < own / total < 0.6
