import re
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest

import hjbkit as hk

ROOT = Path(__file__).parents[1]


FILES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in FILES}


CHECKS = {
    "README.md": lambda v: (v.paths.returns.mean(), v.solution.value(v.rest), 4 * v.paths.returns.std() / 200**0.5),
    "docs/solving.md": lambda v: (v.solution.value([0.0, 0.5], regime=1), [-128.046, -114.159], 0.01),
}
"""By page: a number that its example finds, what that should be, and by how much it may differ."""


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for code in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        exec(code, variables)
    plt.close("all")
    assert any(isinstance(value, hk.Problem) for value in variables.values())
    if page in CHECKS:
        found, expected, slack = CHECKS[page](SimpleNamespace(**variables))
        assert found == pytest.approx(expected, abs=slack)


def test_gallery_page_lists_every_case():
    assert re.findall(r"^\| `([\w-]+)`", PAGES["docs/gallery.md"], re.MULTILINE) == hk.gallery.names()


def test_api_page_names_everything_public():
    assert set(hk.__all__) <= set(re.findall(r"`(\w+)", PAGES["docs/api.md"]))


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, heading in re.findall(r"]\(([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / file if file else ROOT / page
            assert target.is_file(), f"{page}: {file}"
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert heading in [title.lower().replace(" ", "-") for title in titles], f"{page}: {heading}"
