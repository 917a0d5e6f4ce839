"""Run hjbkit from this checkout on any machine with Python 3.11 or newer.

    python run.py hjbkit solve car-on-hill
    python run.py pytest

The first call makes a virtual environment in .venv and installs the project into it.
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin")

if len(sys.argv) < 2:
    sys.exit(__doc__)
installed, wanted = ENVIRONMENT / "installed.toml", (ROOT / "pyproject.toml").read_bytes()
if not installed.exists() or installed.read_bytes() != wanted:
    print(f"Installing into {ENVIRONMENT} ...", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True)
    subprocess.run([PROGRAMS / "python", "-m", "pip", "install", "--quiet", "-e", f"{ROOT}[dev]"], check=True)
    installed.write_bytes(wanted)
sys.exit(subprocess.call([PROGRAMS / sys.argv[1], *sys.argv[2:]]))
