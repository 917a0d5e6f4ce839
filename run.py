"""Run hjbkit from this checkout on any machine with Python 3.15 or newer.

    python run.py hjbkit solve car-on-hill
    python run.py pytest

Each call first installs what its program needs into .venv, unless that is there already.
"""

import sys

# An old Python must be able to read this file, or it could not say what is wrong.
if sys.version_info < (3, 15):  # noqa: UP036
    sys.exit("hjbkit needs Python 3.15 or newer, and this is Python " + sys.version.split()[0] + ".")

import shutil
import subprocess
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin")
EXTRAS = {"pytest": "[test]", "ruff": "[dev]", "mypy": "[dev]", "lint-imports": "[dev]"}


def holds(stamp: Path, text: str) -> bool:
    return stamp.is_file() and stamp.read_text(encoding="utf-8") == text


def make_environment() -> None:
    """Anew if another Python made it, or the checkout has moved."""
    stamp = ENVIRONMENT / "made-by.txt"
    maker = "\n".join([sys.version, sys.base_prefix, str(ROOT)])
    if not holds(stamp, maker):
        venv.create(ENVIRONMENT, with_pip=True, clear=True)
        stamp.write_text(maker, encoding="utf-8")


def install(extra: str) -> None:
    stamp = ENVIRONMENT / ("installed" + extra + ".toml")
    wanted = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    if not holds(stamp, wanted):
        print("Installing hjbkit" + extra + " into " + str(ENVIRONMENT) + " ...", file=sys.stderr)
        pip = [PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--editable", "." + extra]
        subprocess.run(pip, cwd=ROOT, check=True)
        stamp.write_text(wanted, encoding="utf-8")


if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    make_environment()
    install(EXTRAS.get(sys.argv[1], ""))
except (OSError, subprocess.CalledProcessError) as error:
    sys.exit("The install failed: " + str(error) + "\nMend the cause, and run this command again.")
program = shutil.which(sys.argv[1], path=PROGRAMS)
if program is None:
    sys.exit("There is no program " + repr(sys.argv[1]) + " in " + str(PROGRAMS) + ". Try hjbkit or pytest.")
sys.exit(subprocess.call([program, *sys.argv[2:]]))
