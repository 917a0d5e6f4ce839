import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_solves_outside_the_checkout(source, tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, text=True)

    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    pip, package = (programs / "python", "-m", "pip", "--quiet"), f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", package)
    assert "estimated error" in run(programs / "hjbkit", "solve", "three-peaks")
    (installed,) = tmp_path.glob("env/**/site-packages/hjbkit")
    assert (installed / "py.typed").exists()

    check = "import hjbkit as hk; print(hk.load('results/three-peaks.nc').value(0.2))"
    assert float(run(programs / "python", "-c", check)) == pytest.approx(0.5**0.2, abs=1e-3)
