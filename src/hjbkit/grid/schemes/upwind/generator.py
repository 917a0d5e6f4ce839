"""The linear system of a fixed control: the generator of the process, row by row."""

from typing import NamedTuple

import numpy as np

from hjbkit.grid.mesh.stencils import AFTER, BEFORE, CENTRAL, CURVATURE, NODE, Sides, Stencils, advance, arms
from hjbkit.runtime.compilation import inline, kernel


class Coefficients(NamedTuple):
    """The process at each node under its control."""

    control: np.ndarray  # (m, nodes)
    running: np.ndarray  # -inf where going on is not allowed
    drift: np.ndarray  # (d, nodes)
    covariance: np.ndarray  # (d, d, nodes)
    switching: np.ndarray  # (regimes, nodes)
    discount_rate: np.ndarray


class Equation(NamedTuple):
    """max(running + generator V + source - (discount rate + decay) V, stopping value - V) = 0 at each node."""

    decay: np.ndarray
    source: np.ndarray
    stopping_value: np.ndarray
    infeasible: np.ndarray


@kernel
def assemble(
    stencils: Stencils,
    sides: Sides,
    smooth: np.ndarray,
    process: Coefficients,
    equation: Equation,
    values: np.ndarray,
    mixed: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The system A V = b as CSR arrays (entries, columns, starts), b, and each row's duration.

    Where nothing is `smooth`, a row is I - P of a Markov chain. Every row is scaled by that chain's
    mean holding time, which is the duration, or zero where it is better to stop given `values`.
    Upwinding smears like noise, so that much is taken off the noise, as far as there is any.
    """
    dim, size = smooth.shape
    regimes = len(process.switching)
    layer = size // regimes
    width = 4 * dim + regimes + (4 * dim * dim if mixed else 0)
    entries = np.empty(size * width)
    columns = np.empty(size * width, np.int32)
    starts = np.zeros(size + 1, np.int32)
    right = np.empty(size)
    duration = np.zeros(size)
    index = np.zeros(dim, np.int64)
    drift = np.empty(dim)
    variance = np.empty(dim)
    jumps = np.zeros((dim * (dim + 1) // 2, dim), np.int64)
    spreads = np.zeros(dim * (dim + 1) // 2)
    scaled = np.empty((dim, dim))
    basis = np.empty((dim, dim), np.int64)
    for node in range(size):
        first = starts[node]
        end = first + 1  # the diagonal goes first
        gain = process.running[node] + equation.source[node]
        ending = 0.0
        pace = 0.0
        all_smooth = True
        correlated = False
        for axis in range(dim):
            drift[axis] = process.drift[axis, node]
            variance[axis] = process.covariance[axis, axis, node]
            all_smooth &= smooth[axis, node]
            for other in range(axis if mixed else 0):
                correlated |= process.covariance[axis, other, node] != 0
        if correlated and all_smooth:
            end = _mixed_terms(stencils, process.covariance, node, index, entries, columns, end)
        elif correlated:
            _decompose(stencils, process.covariance, node, index, scaled, basis, jumps, spreads)
            end = _oblique(
                stencils, equation.infeasible, node, index, jumps, spreads, drift, variance, entries, columns, end
            )
            for k in range(first + 1, end):
                pace += entries[k]

        for axis in range(dim):
            at = stencils.offsets[axis, index[axis]]
            weights = stencils.weights[axis, index[axis]]
            before, after = arms(stencils, sides, node, axis, index[axis])
            speed = drift[axis]
            spread = variance[axis]
            left = max(spread - abs(speed) * (after if speed > 0 else before), 0.0) if before * after > 0 else spread
            for side in range(2):
                arm = after if side else before
                rate = (max(speed if side else -speed, 0.0) + left / (before + after)) / arm if arm > 0 else 0.0
                pace += rate
                if rate > 0 and not smooth[axis, node]:
                    if sides.kind[side, axis, node] == NODE:
                        entries[end] = rate
                        columns[end] = node + at[1 + 2 * side]
                        end += 1
                    else:
                        gain = gain + rate * sides.payoff[side, axis, node]
                        ending = ending + rate
            for k in range(5 if smooth[axis, node] else 0):
                rate = speed * weights[AFTER if speed > 0 else BEFORE, k] + spread / 2 * weights[CURVATURE, k]
                if at[k] != 0 and rate != 0:
                    entries[end] = rate
                    columns[end] = node + at[k]
                    end += 1
        for regime in range(regimes):
            if process.switching[regime, node] > 0:
                entries[end] = process.switching[regime, node]
                columns[end] = node % layer + regime * layer
                pace += entries[end]
                end += 1

        # A negative rate must not undo the row's dominance. That limit vanishes with the cells and the steps.
        decay = equation.decay[node] + max(process.discount_rate[node], -(pace + equation.decay[node]) / 2)
        if abs(decay) < 1e-13 * pace:  # less would be lost to rounding
            decay = 1e-13 * pace
        time = 1 / (decay + pace)
        diagonal = decay + ending
        flow = 0.0
        for k in range(first + 1, end):
            flow += entries[k] * (values[columns[k]] - values[node])
            diagonal += entries[k]
            entries[k] *= -time
        going_on = values[node] + time * (gain + flow - (decay + ending) * values[node])
        columns[first] = node
        if equation.infeasible[node] or not going_on > equation.stopping_value[node] + 1e-14 * abs(going_on):
            entries[first] = 1.0
            right[node] = 0.0 if equation.infeasible[node] else equation.stopping_value[node]
            end = first + 1
        else:
            entries[first] = diagonal * time
            right[node] = gain * time
            duration[node] = time
        starts[node + 1] = end
        advance(index, stencils.counts)
    return entries[: starts[size]], columns[: starts[size]], starts, right, duration


@inline
def _mixed_terms(
    stencils: Stencils,
    covariance: np.ndarray,
    node: int,
    index: np.ndarray,
    entries: np.ndarray,
    columns: np.ndarray,
    end: int,
) -> int:
    """Central differences for the mixed derivatives."""
    for axis in range(len(index)):
        for other in range(axis):
            for j in range(1, 4):
                for k in range(1, 4):
                    weight = (
                        stencils.weights[axis, index[axis], CENTRAL, j]
                        * stencils.weights[other, index[other], CENTRAL, k]
                    )
                    offset = stencils.offsets[axis, index[axis], j] + stencils.offsets[other, index[other], k]
                    if (
                        offset != 0
                        and abs(weight)
                        * stencils.distances[axis, index[axis], 3]
                        * stencils.distances[other, index[other], 3]
                        > 1e-12
                    ):
                        entries[end] = covariance[axis, other, node] * weight
                        columns[end] = node + offset
                        end += 1
    return end


@kernel
def _decompose(
    stencils: Stencils,
    covariance: np.ndarray,
    node: int,
    index: np.ndarray,
    scaled: np.ndarray,
    basis: np.ndarray,
    jumps: np.ndarray,
    spreads: np.ndarray,
) -> None:
    """Write the covariance, in cells, as a sum of spread * jump jump' over lattice vectors, with no negative spread.

    A diagonally dominant matrix splits along the axes and the diagonals. Any other is sheared, as in
    Gauss's reduction of a lattice basis, until it is dominant. It first gets a little more variance,
    in proportion to the spacing, which bounds the jumps of degenerate noise by the root of the cell count.
    """
    dim = len(index)
    for i in range(dim):
        for j in range(dim):
            scaled[i, j] = covariance[i, j, node] / (_cell(stencils, i, index[i]) * _cell(stencils, j, index[j]))
            basis[i, j] = i == j
    for attempt in range(30):
        worst = 0.5
        row = -1
        column = -1
        dominant = True
        for j in range(dim):
            others = 0.0
            for i in range(dim):
                if i != j and scaled[j, j] > 0:
                    others += abs(scaled[i, j])
                    if abs(scaled[i, j]) > worst * scaled[j, j]:
                        worst = abs(scaled[i, j]) / scaled[j, j]
                        row = i
                        column = j
            dominant &= others <= scaled[j, j] * (1 + 1e-9)
        if dominant or row < 0:
            break
        if attempt == 0:
            extra = np.trace(scaled) / (8 * stencils.cells.min())
            for k in range(dim):
                scaled[k, k] += extra if scaled[k, k] > 0 else 0
            continue
        shear = round(scaled[row, column] / scaled[column, column])
        for k in range(dim):
            basis[k, column] += shear * basis[k, row]
            scaled[row, k] -= shear * scaled[column, k]
        for k in range(dim):
            scaled[k, row] -= shear * scaled[k, column]
    slot = 0
    for i in range(dim):
        for j in range(i + 1):
            spreads[slot] = abs(scaled[i, j])
            for k in range(dim):
                jumps[slot, k] = basis[k, i] + (0 if i == j else basis[k, j] if scaled[i, j] > 0 else -basis[k, j])
                if i == j and k != i:
                    spreads[slot] = max(spreads[slot] - abs(scaled[i, k]), 0.0)
            slot += 1


@inline
def _cell(stencils: Stencils, axis: int, index: int) -> float:
    before = -stencils.distances[axis, index, 1]
    after = stencils.distances[axis, index, 3]
    return (before + after) / 2 if before > 0 and after > 0 else before + after


@kernel
def _oblique(
    stencils: Stencils,
    infeasible: np.ndarray,
    node: int,
    index: np.ndarray,
    jumps: np.ndarray,
    spreads: np.ndarray,
    drift: np.ndarray,
    variance: np.ndarray,
    entries: np.ndarray,
    columns: np.ndarray,
    end: int,
) -> int:
    """Add the jumps that leave the axes, mirrored at the mesh's ends; the rest becomes `variance`."""
    for axis in range(len(index)):
        variance[axis] = 0.0
    for slot in range(len(spreads)):
        length = 0
        for axis in range(len(index)):
            length += abs(jumps[slot, axis])
        for axis in range(len(index)):
            move = jumps[slot, axis]
            _, before, _, after, _ = stencils.distances[axis, index[axis]]
            if length == 1:
                variance[axis] += spreads[slot] * (move * _cell(stencils, axis, index[axis])) ** 2
            elif before < 0 < after:  # on stretched cells, a pair of opposite jumps drifts
                drift[axis] -= spreads[slot] / 2 * move**2 * (before + after)
        for sign in range(-1, 2 if length > 1 and spreads[slot] > 0 else -1, 2):
            landing = node
            for axis in range(len(index)):
                count = stencils.counts[axis]
                there = index[axis] + sign * jumps[slot, axis]
                there = there % count if stencils.periodic[axis] else max(count - 1 - abs(count - 1 - abs(there)), 0)
                landing += (there - index[axis]) * stencils.strides[axis]
            if landing != node and not infeasible[landing]:
                entries[end] = spreads[slot] / 2
                columns[end] = landing
                end += 1
    return end
