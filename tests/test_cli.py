import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import hjbkit as hk
from hjbkit.cli import app

MODEL = """import hjbkit as hk
def build(rate=1):
    return hk.Problem(states=[hk.Axis("x", 0, 1, "exit")], drift=1.0, objective=hk.Maximize(exit=1, discount_rate=rate))
slow = build(0.5)
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, arguments)


def test_help_and_list_load_no_heavy_library():
    code = "import sys; from hjbkit.cli import app; app(['list'], standalone_mode=False); print('numpy' in sys.modules)"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert [line.split()[0] for line in lines] == [*hk.gallery.names(), "False"]


def test_solve_a_gallery_name(tmp_path):
    result = run("solve", "three-peaks")
    assert result.exit_code == 0 and "estimated error" in result.output
    assert hk.load("results/three-peaks.nc").value(0.2) == pytest.approx(0.870551, abs=1e-3)
    assert len(list(tmp_path.glob("results/three-peaks-*.png"))) == 4


@pytest.mark.parametrize(
    ("model", "saved", "rate"), [("my model.py", "my model", 0.5), ("my model.py:build", "my model-build", 1)]
)
def test_solve_a_file_as_windows_saves_it(tmp_path, model, saved, rate):
    (tmp_path / "my model.py").write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    assert run("solve", model, "--out", "a/b", "--no-figures").exit_code == 0
    assert hk.load(f"a/b/{saved}.nc").value(0) == pytest.approx(np.exp(-rate), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "model", "message"),
    [
        ("", "car-on-hil", "Did you mean 'car-on-hill'"),
        ("", "other.py", "no file other.py"),
        ("", "m.py", "defines no problem"),
        (MODEL + "fast = build()", "m.py", "slow, fast"),
        (MODEL, "m.py:quick", "'quick' is no hk.Problem"),
        (MODEL.replace("0, 1,", "1, 0,"), "m.py", "m.py, line 3: The bounds"),
        ("x = (", "m.py", "SyntaxError"),
    ],
)
def test_mistakes_get_a_message(tmp_path, text, model, message):
    (tmp_path / "m.py").write_text(text)
    result = run("solve", model)
    assert result.exit_code == 1 and message in result.output


def test_missed_tolerance_fails_but_keeps_the_solution():
    result = run("solve", "three-peaks", "--points", "33", "--tol", "1e-6", "--no-figures")
    assert result.exit_code == 1 and "out of reach" in result.output
    assert hk.load("results/three-peaks.nc").report.points == (33,)


def test_returns(tmp_path):
    result = run("solve", "on-off", "--returns", "--no-figures")
    assert result.exit_code == 0 and "of the mean standard deviation" in result.output
    assert hk.load("results/on-off-returns.nc").quantile(0.5, 0.5, regime=1) == pytest.approx(0.538469, abs=0.003)


def test_solver_settings_reach_the_solver():
    assert "no setting of the solver Grid" in run("solve", "three-peaks", "--seconds", "3").output
    assert "Did you mean 'neural'" in run("solve", "three-peaks", "--solver", "nueral").output
    assert run("solve", "lqg", "--dim", "1", "--no-figures").exit_code == 0
    assert hk.load("results/lqg.nc").gradient([0.5]).shape == (1,)


@pytest.mark.parametrize("missed", ["value", "law"])
def test_a_missed_accuracy_still_writes_the_law(missed, monkeypatch):
    if missed == "law":
        monkeypatch.setattr("hjbkit.returns.verb.HOPELESS", 0)
    settings = ["--points", "5", "--tol", "1e-20"] * (missed == "value")
    result = run("solve", "on-off", "--returns", "--no-figures", *settings)
    assert result.exit_code == 1 and "error:" in result.output
    assert hk.load("results/on-off-returns.nc").quantile(0.5, 0.5, regime=1) == pytest.approx(0.538469, abs=0.003)


def test_version():
    assert run("--version").output == f"hjbkit {hk.__version__}\n"
