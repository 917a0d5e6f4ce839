"""Finding the problem that the command line names."""

import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import hjbkit as hk
from hjbkit import gallery
from hjbkit.errors import ProblemError


def find_problem(model: str, dim: int | None) -> tuple[str, hk.Problem]:
    """A name for the results, and the problem, from a gallery name or `model.py[:name]`."""
    file, colon, name = model.rpartition(":")
    if not (colon and name.isidentifier()):
        file = model
        name = ""
    path = Path(file).expanduser()
    if model in gallery.names() or not (path.suffix or path.is_file() or len(path.parts) > 1):
        return model, gallery.get(model, **({} if dim is None else {"dim": dim})).problem
    if dim is not None:
        raise ProblemError("--dim is for gallery cases. A model file states its own axes.")
    if not path.is_file():
        raise ProblemError(f"There is no file {path}. Give a Python file, or a name from `hjbkit list`.")
    sys.path.insert(0, str(path.resolve().parent))  # as `python model.py` does
    try:
        chosen = _choose(runpy.run_path(str(path), run_name=path.stem), name)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        kind = "" if isinstance(error, hk.Error) else f"{type(error).__name__}: "
        raise ProblemError(f"{path}{line}: {kind}{error}") from error
    return "-".join(filter(None, [path.stem, name])), chosen


def _choose(variables: dict[str, Any], name: str) -> hk.Problem:
    problems = {key: value for key, value in variables.items() if isinstance(value, hk.Problem)}
    offer = f"Its problems are: {', '.join(problems)}." if problems else "Assign an hk.Problem(...) at its top level."
    if name:
        chosen = variables.get(name)
        chosen = chosen() if callable(chosen) else chosen
        if not isinstance(chosen, hk.Problem):
            raise ProblemError(f"{name!r} is no hk.Problem, nor a function that returns one. {offer}")
        return chosen
    if len(set(problems.values())) != 1:
        raise ProblemError(
            f"Name one problem, as in model.py:name. {offer}" if problems else f"It defines no problem. {offer}"
        )
    return next(iter(problems.values()))
