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
    entries, columns, starts = (
        np.empty(size * width),
        np.empty(size * width, np.int32),
        np.zeros(size + 1, np.int32),
    )
    right, duration, index = np.empty(size), np.zeros(size), np.zeros(dim, np.int64)
    drift, variance = np.empty(dim), np.empty(dim)
    jumps, spreads = np.zeros((dim * (dim + 1) // 2, dim), np.int64), np.zeros(dim * (dim + 1) // 2)
    scaled, basis = np.empty((dim, dim)), np.empty((dim, dim), np.int64)
    for node in range(size):
        first = starts[node]
        end = first + 1  # the diagonal goes first
        gain, ending, pace = process.running[node] + equation.source[node], 0.0, 0.0
        all_smooth, correlated = True, False
        for axis in range(dim):
            drift[axis], variance[axis] = process.drift[axis, node], process.covariance[axis, axis, node]
            all_smooth &= smooth[axis, node]
            for other in range(axis if mixed else 0):
                correlated |= process.covariance[axis, other, node] != 0
        if correlated and all_smooth:
            end = _mixed_terms(stencils, process.covariance, node, index, entries, columns, end)
        elif correlated:
            _decompose(stencils, process.covariance, node, index, scaled, basis, jumps, spreads)
            end = _oblique(
                stencils,
                equation.infeasible,
                node,
                index,
                jumps,
                spreads,
                drift,
                variance,
                entries,
                columns,
                end,
            )
            for k in range(first + 1, end):
                pace += entries[k]

        for axis in range(dim):
            at, weights = stencils.offsets[axis, index[axis]], stencils.weights[axis, index[axis]]
            before, after = arms(stencils, sides, node, axis, index[axis])
            speed, spread = drift[axis], variance[axis]
            left = (
                max(spread - abs(speed) * (after if speed > 0 else before), 0.0)
                if before * after > 0
                else spread
            )
            for side in range(2):
                arm = after if side else before
                rate = (
                    (max(speed if side else -speed, 0.0) + left / (before + after)) / arm if arm > 0 else 0.0
                )
                pace += rate
                if rate > 0 and not smooth[axis, node]:
                    if sides.kind[side, axis, node] == NODE:
                        entries[end], columns[end] = rate, node + at[1 + 2 * side]
                        end += 1
                    else:
                        gain, ending = gain + rate * sides.payoff[side, axis, node], ending + rate
            for k in range(5 if smooth[axis, node] else 0):
                rate = speed * weights[AFTER if speed > 0 else BEFORE, k] + spread / 2 * weights[CURVATURE, k]
                if at[k] != 0 and rate != 0:
                    entries[end], columns[end] = rate, node + at[k]
                    end += 1
        for regime in range(regimes):
            if process.switching[regime, node] > 0:
                entries[end], columns[end] = process.switching[regime, node], node % layer + regime * layer
                pace += entries[end]
                end += 1

        # A negative rate must not undo the row's dominance. That limit vanishes with the cells and the steps.
        decay = equation.decay[node] + max(process.discount_rate[node], -(pace + equation.decay[node]) / 2)
        if abs(decay) < 1e-13 * pace:  # less would be lost to rounding
            decay = 1e-13 * pace
        time, diagonal, flow = 1 / (decay + pace), decay + ending, 0.0
        for k in range(first + 1, end):
            flow += entries[k] * (values[columns[k]] - values[node])
            diagonal += entries[k]
            entries[k] *= -time
        going_on = values[node] + time * (gain + flow - (decay + ending) * values[node])
        columns[first] = node
        if equation.infeasible[node] or not going_on > equation.stopping_value[node] + 1e-14 * abs(going_on):
            entries[first], right[node], end = (
                1.0,
                0.0 if equation.infeasible[node] else equation.stopping_value[node],
                first + 1,
            )
        else:
            entries[first], right[node], duration[node] = diagonal * time, gain * time, time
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
                        entries[end], columns[end] = covariance[axis, other, node] * weight, node + offset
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
            scaled[i, j] = covariance[i, j, node] / (
                _cell(stencils, i, index[i]) * _cell(stencils, j, index[j])
            )
            basis[i, j] = i == j
    for attempt in range(30):
        worst, row, column = 0.5, -1, -1
        dominant = True
        for j in range(dim):
            others = 0.0
            for i in range(dim):
                if i != j and scaled[j, j] > 0:
                    others += abs(scaled[i, j])
                    if abs(scaled[i, j]) > worst * scaled[j, j]:
                        worst, row, column = abs(scaled[i, j]) / scaled[j, j], i, j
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
                jumps[slot, k] = basis[k, i] + (
                    0 if i == j else basis[k, j] if scaled[i, j] > 0 else -basis[k, j]
                )
                if i == j and k != i:
                    spreads[slot] = max(spreads[slot] - abs(scaled[i, k]), 0.0)
            slot += 1


@inline
def _cell(stencils: Stencils, axis: int, index: int) -> float:
    before, after = -stencils.distances[axis, index, 1], stencils.distances[axis, index, 3]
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
            move, (_, before, _, after, _) = jumps[slot, axis], stencils.distances[axis, index[axis]]
            if length == 1:
                variance[axis] += spreads[slot] * (move * _cell(stencils, axis, index[axis])) ** 2
            elif before < 0 < after:  # on stretched cells, a pair of opposite jumps drifts
                drift[axis] -= spreads[slot] / 2 * move**2 * (before + after)
        for sign in range(-1, 2 if length > 1 and spreads[slot] > 0 else -1, 2):
            landing = node
            for axis in range(len(index)):
                count, there = stencils.counts[axis], index[axis] + sign * jumps[slot, axis]
                there = (
                    there % count
                    if stencils.periodic[axis]
                    else max(count - 1 - abs(count - 1 - abs(there)), 0)
                )
                landing += (there - index[axis]) * stencils.strides[axis]
            if landing != node and not infeasible[landing]:
                entries[end], columns[end] = spreads[slot] / 2, landing
                end += 1
    return end
