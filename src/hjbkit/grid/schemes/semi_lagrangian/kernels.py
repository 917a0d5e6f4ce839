"""The sequential loops over a `Chain`."""

import numpy as np

from hjbkit.grid.mesh.interpolation import simplex
from hjbkit.grid.schemes.semi_lagrangian.chain import STOP
from hjbkit.runtime.compilation import inline, kernel

ROUNDING = 1e-13
"""What the sums of a row, each divided by its chance of leaving, can lose of a value."""


@inline
def _worth(
    reward: np.ndarray, successor: np.ndarray, weight: np.ndarray, values: np.ndarray, node: int, candidate: int
) -> float:
    total = reward[node, candidate]
    for slot in range(weight.shape[2]):
        total += weight[node, candidate, slot] * values[np.uint32(successor[node, candidate, slot])]
    return total


@kernel
def regrets(
    reward: np.ndarray, successor: np.ndarray, weight: np.ndarray, values: np.ndarray, scale: float, regret: np.ndarray
) -> None:
    """Write how much each candidate falls short of its node's value, in units of `scale` and 10 at most."""
    for node in range(reward.shape[0]):
        for candidate in range(reward.shape[1]):
            shortfall = (values[node] - _worth(reward, successor, weight, values, node, candidate)) / scale
            regret[node, candidate] = max(shortfall, 0) if shortfall < 10 else 10


@kernel
def sweep(
    reward: np.ndarray,
    successor: np.ndarray,
    weight: np.ndarray,
    stopping_value: np.ndarray,
    values: np.ndarray,
    choices: np.ndarray,
    lines: np.ndarray,
    length: int,
    backwards: bool,
    centre: float,
    scale: float,
) -> float:
    """One Gauss-Seidel pass over the grid lines that start at the nodes `lines`.

    Returns the largest change, relative to `scale` plus the value's distance from `centre`.
    """
    largest = 0.0
    for line in lines:
        for k in range(length):
            node = line + (length - 1 - k if backwards else k)
            old = values[node]
            if old == -np.inf:
                continue
            held = choices[node]
            best = stopping_value[node]
            choice = STOP
            held_value = best
            for candidate in range(reward.shape[1]):
                total = _worth(reward, successor, weight, values, node, candidate)
                if candidate == held:
                    held_value = total
                if total > best:
                    best = total
                    choice = candidate
            # A tie keeps the old choice: without discounting, the other could be an endless loop.
            if held_value >= best - ROUNDING * abs(best):
                best = held_value
                choice = held
            values[node] = best
            choices[node] = choice
            change = abs(best - old) - ROUNDING * abs(old)
            largest = max(largest, change / (scale + abs(old - centre)))
    return largest


@kernel
def bypass(
    reward: np.ndarray, successor: np.ndarray, weight: np.ndarray, stopping_value: np.ndarray, feasible: np.ndarray
) -> None:
    """Forbid the candidates with under a tenth of their weight on feasible nodes, and move the others' weight there."""
    size, candidates, slots = weight.shape
    dying = True
    backwards = False
    while True:
        last = not dying
        dying = False
        backwards = not backwards
        for k in range(size):
            node = size - 1 - k if backwards else k
            has_move = stopping_value[node] > -np.inf
            for candidate in range(candidates if feasible[node] else 0):
                total = 0.0
                kept = 0.0
                for slot in range(slots):
                    total += weight[node, candidate, slot]
                    kept += weight[node, candidate, slot] * feasible[successor[node, candidate, slot]]
                if kept < total / 10:
                    reward[node, candidate] = -np.inf
                has_move |= reward[node, candidate] > -np.inf
                for slot in range(slots if last and 0 < kept < total else 0):
                    weight[node, candidate, slot] *= total / kept * feasible[successor[node, candidate, slot]]
                    if weight[node, candidate, slot] == 0:
                        successor[node, candidate, slot] = size
            dying |= feasible[node] and not has_move
            feasible[node] &= has_move
        if last:
            return


@kernel
def fill_from_feet(
    reward: np.ndarray,
    successor: np.ndarray,
    weight: np.ndarray,
    first: int,
    controls: int,
    counts: np.ndarray,
    periodic: np.ndarray,
    position: np.ndarray,
    rising: np.ndarray,
    gain: np.ndarray,
    discount: np.ndarray,
) -> None:
    """Write rows (lanes, holds) of a chain; lane k belongs to node (first + k) // controls.

    A foot is shared among the corners of a simplex, and a node's weight on itself is solved out.

    """
    dim = len(counts)
    nowhere = 1
    for axis in range(dim):
        nowhere *= counts[axis]
    share = np.empty(dim + 1)
    jump = np.empty(dim + 1, np.int64)
    for lane in range(reward.shape[0]):
        node = (first + lane) // controls
        for hold in range(reward.shape[1]):
            corner = simplex(counts, periodic, position, rising, hold, lane, share, jump)
            leaving = 1.0 - discount[hold, lane]
            previous = 1.0
            for slot in range(dim + 1):
                mass = discount[hold, lane] * (previous - share[slot])
                moves = mass > 0 and corner != node
                successor[lane, hold, slot] = corner if moves else nowhere
                weight[lane, hold, slot] = mass if moves else 0.0
                leaving += mass if moves else 0.0
                corner = corner + jump[slot]
                previous = share[slot]
            if leaving > 0:
                reward[lane, hold] = gain[hold, lane] / leaving
                for slot in range(dim + 1):
                    weight[lane, hold, slot] *= 1 / leaving
            else:  # stuck here for ever, undiscounted
                reward[lane, hold] = 0.0 if gain[hold, lane] == 0 else gain[hold, lane] * np.inf


@kernel
def update_hopes(
    reward: np.ndarray,
    successor: np.ndarray,
    weight: np.ndarray,
    settled: np.ndarray,
    hopes: np.ndarray,
    by_chance: bool,
    backwards: bool,
) -> float:
    """One pass that gives each node the hope of its best move, and returns the largest change.

    A move that ends has the hope one. Any other has the mean of its successors' `by_chance`, and else their best.
    """
    size, candidates, slots = weight.shape
    largest = 0.0
    for k in range(size):
        node = size - 1 - k if backwards else k
        if settled[node]:
            continue
        best = 0.0
        for candidate in range(candidates):
            if reward[node, candidate] == -np.inf:
                continue
            mass = weighted = most = 0.0
            for slot in range(slots):
                if weight[node, candidate, slot] > 0:
                    hope = hopes[successor[node, candidate, slot]]
                    mass += weight[node, candidate, slot]
                    weighted += weight[node, candidate, slot] * hope
                    most = max(most, hope)
            best = max(best, 1.0 if mass == 0 else weighted / mass if by_chance else most)
            if best == 1:
                break
        largest = max(largest, abs(best - hopes[node]))
        hopes[node] = best
    return largest
