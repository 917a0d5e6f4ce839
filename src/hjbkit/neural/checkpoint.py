"""A file from which interrupted training goes on as if it had never stopped."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.neural.training import Progress, Training
from hjbkit.problem.probing import probe, scattered
from hjbkit.solution import files
from hjbkit.solution.outline import agree

KIND = "checkpoint"
PAUSE = 50
"""Between two writes, training runs this many times as long as one takes."""


class Checkpoint:
    def __init__(self, path: Path, training: Training) -> None:
        self.path, self.training, self.due = path, training, 0.0
        model, weights = training.blank.model, training.blank.weights
        outputs = probe(model, scattered(model, model.space.sample(32)))
        numbers = [training.seed, model.discount_rate, model.horizon, model.sign, *(w.size for w in weights)]
        faces = [model.space.faces(kind) for kind in ("exit", "reflect", "constrain", "periodic")]
        parts = [numbers, *faces, model.space.window, *outputs.values()]
        self.fingerprint = np.concatenate([np.ravel(np.asarray(part, float)) for part in parts])

    def resume(self) -> Progress:
        """What the file holds, or a fresh start if there is none. A file of anything else is left as it is."""
        start = self.training.start()
        if not self.path.exists():
            self.keep(start)  # a path that cannot be written fails now, not after the work
            return start
        kind, _, arrays = files.read_file(self.path)
        leaves, structure = jax.tree.flatten(start)
        stored = [arrays.get(f"part{k}", np.zeros(0)) for k in range(len(leaves))]
        fits = all(part.size == np.size(leaf) for part, leaf in zip(stored, leaves, strict=True))
        if not (kind == KIND and fits and agree(arrays["fingerprint"], self.fingerprint)):
            raise ProblemError(
                f"{self.path} is no checkpoint of this problem, seed and network. Choose another `checkpoint`, or "
                "delete that file."
            )
        return jax.tree.unflatten(structure, map(_like, leaves, stored))

    def keep(self, progress: Progress) -> None:
        began = time.perf_counter()
        if began >= self.due or progress.schedule.is_over:
            named = {f"part{k}": leaf for k, leaf in enumerate(jax.tree.leaves(progress))}
            flat = {name: np.asarray(part, float).ravel() for name, part in named.items() if np.size(part)}
            flat["fingerprint"] = self.fingerprint
            files.write_file(
                self.path, KIND, {}, {name: ((f"{name}_entry",), part) for name, part in flat.items()}
            )
            self.due = began + PAUSE * (time.perf_counter() - began) * bool(progress.schedule.rounds)


def _like(leaf: Any, stored: np.ndarray) -> Any:
    if type(leaf) in (bool, int, float):
        return type(leaf)(stored.item())
    return stored.reshape(np.shape(leaf)).astype(np.asarray(leaf).dtype)[()]
