import json
from pathlib import Path

import pytest

from experiments.__main__ import main


@pytest.fixture
def quick():
    """Run an experiment's quick form as the command does, and return its results."""

    def run(name):
        main([name, "--quick"])
        assert Path(f"results/{name}.png").stat().st_size > 10_000
        return json.loads(Path(f"results/{name}.json").read_text())

    return run
