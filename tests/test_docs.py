"""The manual's code runs, and its reference is complete."""

import re
from pathlib import Path

import pytest

import dynpg_torch as dp

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs(page, capsys):
    namespace = {"__name__": "__main__"}
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), namespace)
        printed = capsys.readouterr().out
        for promised in re.findall(r"# prints (.+)$", block, re.M):
            assert promised in printed


@pytest.mark.parametrize("name", dp.__all__)
def test_every_public_name_is_documented(name):
    thing, reference = getattr(dp, name), (ROOT / "docs/api.md").read_text("utf-8")
    assert re.search(rf"^::: dynpg_torch\..*\b{name}$", reference, re.M)
    for member in (thing, *(getattr(thing, inner) for inner in getattr(thing, "__all__", ()))):
        assert member.__doc__
