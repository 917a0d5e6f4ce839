"""A file from which interrupted training goes on as if it had never stopped."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.neural.training import Progress, Training
from hjbkit.solution import files
from hjbkit.solution.outline import agree, fingerprint

KIND = "checkpoint"
PAUSE = 50
"""Between two writes, training runs this many times as long as one takes."""


class Checkpoint:
    def __init__(self, path: Path, training: Training) -> None:
        self.path = path
        self.training = training
        self.due = 0.0
        self.unwritten: Progress | None = None
        model = training.blank.model
        weights = training.blank.weights
        outputs = fingerprint(model, model.space.sample(32))
        numbers = [
            *map(int, str(training.seed)),
            model.discount_rate,
            model.horizon,
            model.sign,
            *(w.size for w in weights),
        ]
        faces = [model.space.faces(kind) for kind in ("exit", "reflect", "constrain", "periodic")]
        parts = [numbers, *faces, model.space.window, *outputs.values()]
        self.signature = training.blank.signature()
        self.fingerprint = np.concatenate([np.ravel(np.asarray(part, float)) for part in parts])

    def resume(self) -> Progress:
        """What the file holds, or a fresh start if there is none. A file of anything else is left as it is."""
        start = self.training.start()
        if not self.path.exists():
            self.keep(start)  # a path that cannot be written fails now, not after the work
            return start
        kind, description, arrays = files.read_file(self.path)
        leaves, structure = jax.tree.flatten(start)
        stored = [arrays.get(f"part{k}", np.zeros(0)) for k in range(len(leaves))]
        fits = all(part.size == np.size(leaf) for part, leaf in zip(stored, leaves, strict=True))
        if not (
            kind == KIND
            and description.get("parts", _names(start)) == _names(start)
            and fits
            and agree(arrays["fingerprint"], self.fingerprint)
            and np.allclose(arrays["signature"], self.signature, rtol=1e-3, atol=1e-4)
        ):
            raise ProblemError(
                f"{self.path} is no checkpoint of this problem, seed and network. Choose another `checkpoint`, or "
                "delete that file."
            )
        return jax.tree.unflatten(structure, map(_like, leaves, stored, strict=True))

    def keep(self, progress: Progress) -> None:
        """What the time budget has hurried is not kept, so that a later run can go on at leisure."""
        schedule = progress.schedule
        began = time.perf_counter()
        self.unwritten = self.unwritten if schedule.hurried else progress
        if self.unwritten is not None and (began >= self.due or schedule.is_over or schedule.hurried):
            named = {f"part{k}": leaf for k, leaf in enumerate(jax.tree.leaves(self.unwritten))}
            named |= {"fingerprint": self.fingerprint, "signature": self.signature}
            flat = {name: np.asarray(part, float).ravel() for name, part in named.items() if np.size(part)}
            files.write_file(
                self.path,
                KIND,
                {"parts": _names(progress)},
                {name: ((f"{name}_entry",), part) for name, part in flat.items()},
            )
            self.due = began + PAUSE * (time.perf_counter() - began) * bool(schedule.rounds)
            self.unwritten = None


def _like(leaf: Any, stored: np.ndarray) -> Any:
    if type(leaf) in (bool, int, float):
        return type(leaf)(stored.item())
    return stored.reshape(np.shape(leaf)).astype(np.asarray(leaf).dtype)[()]


def _names(progress: Progress) -> list[str]:
    """The parts are stored by position, so a file with other names is refused. Version 1 has these, unnamed."""
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(progress)]
