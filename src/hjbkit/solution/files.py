"""The file format: NetCDF with a version, a checksum and no code."""

import dataclasses
import gzip
import json
import math
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from hjbkit.errors import ProblemError
from hjbkit.problem.axis import Axis
from hjbkit.solution.answers import Answers
from hjbkit.solution.outline import Outline
from hjbkit.solution.report import Report
from hjbkit.solution.representation import Variables

FORMAT_VERSION = 2
MOST_CLASSIC_BYTES = 2**31 - 4
"""Of one array in a classic file. A larger one takes NetCDF-4."""


class Stored(NamedTuple):
    kind: str
    arrays: dict[str, np.ndarray]
    outline: Outline
    report: Report
    evaluated: bool
    returns: Any


def write(solution: Answers, path: str | os.PathLike[str], more: Variables | None = None, returns: Any = None) -> None:
    """A return distribution adds `more` variables, and the description of its `returns`."""
    outline = solution.outline
    variables = solution.representation.variables(outline.sign) | (more or {})
    variables["probe_states"] = ("axis", "probe"), outline.probe_states
    variables |= {
        _probe_name(name): ((f"{_probe_name(name)}_entry",), numbers) for name, numbers in outline.probes.items()
    }
    description = {
        "states": [dataclasses.asdict(axis) for axis in outline.states],
        "control_shape": outline.control_shape,
        "sign": outline.sign,
        "regimes": outline.regimes,
        "probes": list(outline.probes),
        "evaluated": solution.evaluated,
        "report": dataclasses.asdict(solution.report),
        "returns": returns,
    }
    labels = {f"axis{k}": axis.name for k, axis in enumerate(outline.states)}
    write_file(path, solution.representation.kind, description, variables, labels)


def write_file(
    path: str | os.PathLike[str],
    kind: str,
    description: Any,
    variables: Variables,
    labels: dict[str, str] | None = None,
) -> None:
    """Replace the file in one step, so that a failure leaves the earlier one whole."""
    path = Path(path).expanduser().resolve()
    attributes = {"kind": kind, "description": json.dumps(_plain(description), allow_nan=False)}
    dataset = xr.Dataset(variables, attrs={"format": "hjbkit", "format_version": FORMAT_VERSION, **attributes})
    for name, label in (labels or {}).items():
        if name in dataset:
            dataset[name].attrs["long_name"] = label
    dataset.attrs["checksum"] = _checksum(dataset)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".hjbkit-") as folder:
            draft = Path(folder, "draft.nc")
            is_classic = all(array.nbytes <= MOST_CLASSIC_BYTES for array in dataset.variables.values())
            dataset.to_netcdf(draft, engine="scipy" if is_classic else "netcdf4")
            if path.suffix == ".gz":
                with draft.open("rb") as plain, gzip.open(draft := Path(folder, path.name), "wb") as packed:
                    shutil.copyfileobj(plain, packed)
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            if path.is_file():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise ProblemError(
            f"Cannot write {path}: {error.strerror}. Choose a file in a folder that exists and can be written."
        ) from error


def read_file(path: str | os.PathLike[str]) -> tuple[str, Any, dict[str, np.ndarray]]:
    """The kind, the description and the arrays."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ProblemError(f"There is no file {path}.")
    damaged = ProblemError(f"{path} is damaged, or is no file from `Solution.save`. Restore it or solve again.")
    try:
        dataset = _dataset(path)
        version = int(dataset.attrs["format_version"])
        whole = version > FORMAT_VERSION or dataset.attrs["checksum"] == _checksum(dataset)
    except PermissionError as error:
        raise ProblemError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a broken header can fail in any way
        raise damaged from error
    if version > FORMAT_VERSION:
        raise ProblemError(
            f"{path} has format version {version}, which is newer than the version {FORMAT_VERSION} that this "
            "hjbkit reads. Upgrade hjbkit."
        )
    if not whole:
        raise damaged
    arrays = {str(name): _native(variable) for name, variable in dataset.variables.items()}
    return dataset.attrs["kind"], json.loads(dataset.attrs["description"]), arrays


def read(path: str | os.PathLike[str]) -> Stored:
    kind, description, arrays = read_file(path)
    if kind == "checkpoint":
        raise ProblemError(f"{path} is a checkpoint. Resume it with hk.solve(problem, hk.Neural(checkpoint=path)).")
    outline = Outline(
        tuple(Axis(**axis) for axis in description["states"]),
        tuple(description["control_shape"]),
        description["sign"],
        description["regimes"],
        arrays["probe_horizon"].item(),
        arrays["probe_states"],
        {name: arrays[_probe_name(name)] for name in description["probes"]},
    )
    report = Report.restore(description["report"])
    return Stored(kind, arrays, outline, report, description["evaluated"], description.get("returns"))


def _dataset(path: Path) -> xr.Dataset:
    """Going by the contents, since the name may say otherwise."""
    contents = path.read_bytes()
    if contents.startswith(b"\x1f\x8b"):
        contents = gzip.decompress(contents)
    return xr.load_dataset(contents, engine="scipy" if contents.startswith(b"CDF") else "netcdf4", decode_cf=False)


def _plain(described: Any) -> Any:
    """JSON has no infinity, so an unknown error is null."""
    if isinstance(described, dict):
        return {key: _plain(value) for key, value in described.items()}
    return None if isinstance(described, float) and not math.isfinite(described) else described


def _probe_name(name: str) -> str:
    return "probe_" + name.replace(".", "_")


def _native(variable: xr.Variable) -> np.ndarray:
    return np.ascontiguousarray(variable.values, variable.dtype.newbyteorder("<"))


def _checksum(dataset: xr.Dataset) -> str:
    total = zlib.crc32(f"{dataset.attrs['kind']}{dataset.attrs['description']}".encode())
    for name in sorted(map(str, dataset.variables)):
        array = _native(dataset.variables[name])
        total = zlib.crc32(array.data, zlib.crc32(f"{name}{array.shape}".encode(), total))
    return f"crc32:{total:08x}"
