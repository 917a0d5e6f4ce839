import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import hjbkit as hk

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/problems.md", "docs/solving.md", "docs/risk.md"])
def test_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(code, variables)
    plt.close("all")
    assert any(isinstance(value, hk.Problem) for value in variables.values())


def test_gallery_page_lists_every_case():
    page = (ROOT / "docs/gallery.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `([\w-]+)`", page, re.MULTILINE) == hk.gallery.names()
