"""Logged transitions: from the user's table to checked arrays."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree

from hjbkit.errors import ProblemError
from hjbkit.model.space import Space
from hjbkit.problem.controls import Ball, Box, Choices

ROUNDING = 1e-5
"""The share by which a logged control may miss its set, as one in float32 does."""
BLOCKS = 60
ENOUGH_ROWS = 20_000
LONGEST_JOINED = 0.03


class Log(NamedTuple):
    """Transitions in the solvers' coordinates. The last axis runs over rows."""

    y: np.ndarray  # (d, rows)
    move: np.ndarray  # (d, rows), the short way round on a periodic axis
    u: np.ndarray  # (m, rows); for `Choices`, one row with the number of the choice
    reward: np.ndarray
    dt: np.ndarray
    ended: np.ndarray

    @property
    def next_y(self) -> np.ndarray:
        return self.y + self.move

    def take(self, rows: Any) -> Log:
        return Log(*(field[..., rows] for field in self))

    def walled(self, span: np.ndarray) -> np.ndarray:
        """The steps that end at the furthest point of an axis, where a wall may have stopped them."""
        stop = self.next_y
        ends = np.array([stop.min(axis=1, keepdims=True), stop.max(axis=1, keepdims=True)])
        stopped = ((np.abs(stop - ends) < 1e-7 * span[:, None]) & (ends[1] > ends[0])).any(axis=(0, 1))
        return stopped & (stopped.mean() < 0.7)

    def joined(self, space: Space) -> Log:
        """Very many short steps in a row under one control count as fewer and longer ones, which tell as much."""
        steps = np.abs(self.move / space.width).max(axis=0)
        length = int(min(len(steps) / ENOUGH_ROWS, (LONGEST_JOINED / (np.quantile(steps, 0.9) + 1e-9)) ** 1.5))
        if length < 2:
            return self
        follows = (np.abs(self.y[:, 1:] - self.next_y[:, :-1]) < 1e-9 * space.width).all(axis=0)
        follows &= (self.u[:, 1:] == self.u[:, :-1]).all(axis=0) & ~self.ended[1:] & ~self.ended[:-1]
        rows = np.arange(len(steps))
        first = np.flatnonzero((rows - np.maximum.accumulate(rows * np.append(True, ~follows))) % length == 0)
        move, reward, dt = (np.add.reduceat(part, first, axis=-1) for part in (self.move, self.reward, self.dt))
        return Log(self.y[:, first], move, self.u[:, first], reward, dt, self.ended[first])

    def folds(self, count: int) -> np.ndarray:
        """Each row's fold. Runs of rows stay together, since neighbours in time are no test of each other."""
        return np.arange(len(self.dt)) * min(BLOCKS, len(self.dt)) // len(self.dt) % count


def read_log(transitions: Any, space: Space, controls: Choices | Box | Ball | None) -> Log:
    table = _Table(transitions)
    x = table.columns("x", space.names, "")
    next_x = table.columns("next_x", space.names, "next_")
    table.require_lengths(x | next_x, len(next(iter(x.values()))))
    y, next_y = (_states(table, columns, space) for columns in (x, next_x))
    reward, dt, ended = (table.one_column(field, y.shape[1]) for field in ("reward", "dt", "terminated"))
    table.require("dt", dt, dt > 0, "a time step must be positive")
    table.require("terminated", ended, np.isin(ended, (0, 1)), "it must be true or false")
    move = next_y - y
    move -= space.faces("periodic")[0] * space.width * np.round(move / space.width)
    return Log(y, move, _controls(table, controls, len(dt)), reward, dt, ended > 0)


def _states(table: _Table, columns: dict[str, np.ndarray], space: Space) -> np.ndarray:
    if len(columns) != space.dim:
        raise ProblemError(
            f"There are {space.dim} axes ({', '.join(space.names)}), but the log has {len(columns)} columns for "
            f"them: {', '.join(columns)}."
        )
    for (name, column), log in zip(columns.items(), space.logs, strict=True):
        if log:
            table.require(name, column, column > 0, "a state on a log axis must be positive")
    return space.from_user(np.array(list(columns.values())))


def _controls(table: _Table, controls: Choices | Box | Ball | None, rows: int) -> np.ndarray:
    if controls is None:
        return np.zeros((0, rows))
    columns = table.columns("u")
    table.require_lengths(columns, rows)
    u = np.array(list(columns.values()))
    names = ", ".join(columns)
    if isinstance(controls, Choices):
        sizes = {controls.values[0].size}
    elif isinstance(controls, Ball):
        sizes = {controls.dim}
    else:
        sides = [side for side in (controls.low, controls.high) if not callable(side)]
        sizes = {max(side.size for side in sides), *[len(u)] * (len(sides) < 2)} if sides else {len(u)}
    if len(u) not in sizes:
        raise ProblemError(f"A control has {max(sizes)} components, but the log has {len(u)}: {names}.")
    if isinstance(controls, Choices):
        chosen = _choices(table, names, u, controls.values.reshape(len(controls.values), -1))
        if len(controls.values) > 1:
            _require_varied(table, names, _by_row(u), chosen)
        return chosen[None]
    if isinstance(controls, Ball):
        inside = np.linalg.norm(u, axis=0) <= controls.radius * (1 + ROUNDING)
        table.require(names, u.T, inside, "the control must lie in the `Ball`")
    for k, (name, column) in enumerate(columns.items()):
        if isinstance(controls, Box):
            for sign, side in ((-1, controls.low), (1, controls.high)):
                bound = sign * np.inf if callable(side) else np.broadcast_to(side, len(u))[k]
                inside = sign * column <= sign * bound + ROUNDING * np.abs(column).max()
                table.require(name, column, inside, f"the `Box` ends at {bound:g}")
        _require_varied(table, name, column, column)
    return u


def _choices(table: _Table, name: str, u: np.ndarray, values: np.ndarray) -> np.ndarray:
    miss, chosen = KDTree(values).query(u.T)
    known = miss <= ROUNDING * np.abs(values).max()
    table.require(name, _by_row(u), known, f"the `Choices` are {values.squeeze().tolist()!r:.80}")
    return chosen.astype(float)


def _by_row(u: np.ndarray) -> np.ndarray:
    return u[0] if len(u) == 1 else u.T


def _require_varied(table: _Table, name: str, shown: np.ndarray, column: np.ndarray) -> None:
    if np.ptp(column) <= ROUNDING * np.abs(column).max():
        raise ProblemError(
            f"Column {name!r} is {shown[0].tolist()} from {table.row(0)} to {table.row(len(column) - 1)}: the "
            "control was never varied, so its effect cannot be known. Log other controls too, or pass "
            "controls=None to model the process as it ran."
        )


class _Table:
    """A mapping, a DataFrame, a structured array or an object with attributes, by column."""

    def __init__(self, given: Any) -> None:
        self.labels = given.index if hasattr(given, "iloc") else None
        if isinstance(given, Mapping):
            self.fields = dict(given)
        elif hasattr(given, "columns"):
            names = [name[0] if isinstance(name, tuple) else name for name in given.columns]
            self.fields = {name: given[name] for name in names}
        elif getattr(getattr(given, "dtype", None), "names", None):
            self.fields = {name: given[name] for name in given.dtype.names}
        else:
            self.fields = given._asdict() if hasattr(given, "_asdict") else getattr(given, "__dict__", {})
        if not self.fields:
            raise ProblemError(
                "`transitions` must be a DataFrame, or a dict of arrays, with the fields x, u, reward, dt, next_x "
                f"and terminated, not {given!r:.80}."
            )
        self.fields = {str(name).strip(): column for name, column in self.fields.items()}

    def row(self, position: int) -> str:
        label = position if self.labels is None or position >= len(self.labels) else self.labels[position]
        return f"row {position}" + (f" (index {label})" if label != position else "")

    def columns(self, field: str, axes: tuple[str, ...] = (), prefix: str = "") -> dict[str, np.ndarray]:
        """The field's components: from one column of vectors, or from columns named by axis or by number."""
        by_axis = [[f"{start}{axis}" for axis in axes] for start in (prefix, f"{field}_")]
        numbered = [name for name in self.fields if re.fullmatch(rf"{field}[_\[.]?\d+]?", name)]
        numbered.sort(key=lambda name: int(re.findall(r"\d+", name)[-1]))
        if not set(axes).isdisjoint(("u", "reward", "dt", "terminated")):
            del by_axis[0]
        for names in (*by_axis, [field], numbered):
            if names and all(name in self.fields for name in names):
                return {key: column for name in names for key, column in self._numbers(name).items()}
        others = f", nor {' and '.join(map(repr, by_axis[0]))}" if axes and by_axis[0] != [field] else ""
        raise ProblemError(
            f"The log has no column {field!r}{others}. Its columns are {', '.join(map(repr, self.fields)):.300}."
        )

    def one_column(self, field: str, rows: int) -> np.ndarray:
        column, *others = (columns := self.columns(field)).values()
        if others:
            raise ProblemError(f"Column {field!r} must hold one number a row, not {len(columns)}.")
        if field != "reward" and np.ndim(self.fields.get(field, ())) == 0:
            return np.full(rows, column[0])
        self.require_lengths(columns, rows)
        return column

    def require(self, name: str, column: Any, sound: np.ndarray, reason: str) -> None:
        for position in np.flatnonzero(~sound)[:1]:
            shown = np.asarray(column[position]).tolist()
            shown = "NaN" if shown != shown else f"{shown!r:.60}"
            raise ProblemError(f"Column {name!r} is {shown} in {self.row(position)}, but {reason}.")

    def require_lengths(self, columns: dict[str, np.ndarray], rows: int) -> None:
        if not rows:
            raise ProblemError("The log has no rows.")
        for name, column in columns.items():
            if len(column) != rows:
                raise ProblemError(
                    f"Column {name!r} has {len(column)} rows and the states have {rows}, so row "
                    f"{min(rows, len(column))} is incomplete. Give all columns one length."
                )

    def _numbers(self, name: str) -> dict[str, np.ndarray]:
        given = self.fields[name]
        kind = getattr(getattr(given, "dtype", None), "kind", None)
        if kind == "M":
            raise ProblemError(f"Column {name!r} holds dates, from {self.row(0)} on. Give numbers.")
        try:
            array = np.array(given / np.timedelta64(1, "s") if kind == "m" else given, dtype=float, ndmin=1)
        except TypeError, ValueError:
            array = self._row_by_row(name, list(given))
        parts = array.reshape(len(array), int(np.prod(array.shape[1:]))).T
        columns = {name + f"[{k}]" * (len(parts) > 1): part for k, part in enumerate(parts)}
        for key, column in columns.items():
            self.require(key, column, np.isfinite(column), "every entry must be a finite number")
        return columns

    def _row_by_row(self, name: str, entries: list[Any]) -> np.ndarray:
        """A column of vectors, or one with an entry that is no number."""
        rows: list[np.ndarray] = []
        for position, entry in enumerate(entries):
            try:
                rows.append(np.array(entry, dtype=float).reshape(rows[0].shape if rows else -1))
            except TypeError, ValueError:
                wanted = f"{rows[0].size} numbers" if rows and rows[0].size > 1 else "a number"
                wanted = "true or false, and not text" if name == "terminated" else wanted
                raise ProblemError(
                    f"Column {name!r} is {entry!r:.60} in {self.row(position)}, where it must be {wanted}."
                ) from None
        return np.array(rows)
