"""The fixed point of the distributional Bellman operator on one chain."""

from typing import NamedTuple

import numpy as np

from hjbkit.returns.cells import layout, with_mean
from hjbkit.returns.chain import BranchChain, LawSlice, expected_sum, split
from hjbkit.returns.mixing import sweep

MEMORY = 6
PATIENCE = 25
MOST_ROUNDS = 400


class Settled(NamedTuple):
    laws: LawSlice
    risk: np.ndarray  # the variance that each node's step adds
    unsettled: float  # how far the laws may still be from the fixed point, in standard deviations
    work: int  # in branches mixed


def settle(chain: BranchChain, guess: np.ndarray | None, focus: np.ndarray, precision: float) -> Settled:
    """The mean and the variance solve linear equations. Iteration only has to find the shape.

    `guess` holds cell means, and `focus` weighs the nodes.
    """
    cells = layout(chain.known.means.shape[1])
    dim = chain.mesh.space.dim
    known = chain.known
    once, once_known = split(chain.transitions(1), dim)
    squared = chain.transitions(2)
    twice, twice_known = split(squared, dim)
    bounds = chain.bounds()
    value = expected_sum(once, np.sum(chain.chance * chain.reward, axis=1) + once_known @ known.value)
    outcomes = chain.reward + chain.discount * (chain.feet @ np.append(value, known.value)).reshape(chain.size, -1)
    risk = np.sum(chain.chance * (outcomes - value[:, None]) ** 2, axis=1)
    finite = np.isfinite(known.variance)
    variance = expected_sum(twice, risk + twice_known @ np.where(finite, known.variance, 0), tolerance=1e-6).clip(0)
    if guess is None:
        guess = value[:, None] + np.sqrt(variance)[:, None] * cells.normal
    table = np.vstack([with_mean(guess, value, bounds), known.means])
    laws = table[: chain.size]
    loops = np.diff((squared[:, : chain.size] != 0).indptr) > 0
    branches = (chain.chance, chain.reward, chain.discount)
    feet = (chain.feet.indptr, chain.feet.indices, chain.feet.data)

    def update(nodes: np.ndarray) -> None:
        sweep(table, nodes, branches, feet, cells, bounds)

    update(np.flatnonzero(~loops))
    nodes = np.flatnonzero(loops)
    unsettled = 0.0
    rounds = 0
    if nodes.size:
        order = np.append(nodes, nodes[::-1])
        steps = expected_sum(twice, 1.0 * (loops & (variance > 1e-12 * (focus @ variance))), tolerance=1e-2)
        update(order)
        spread = np.abs(laws - value[:, None]) @ cells.masses
        size = focus @ spread + 1e-9 * (focus @ np.abs(value)) + 1e-300
        # A change in one round adds up over the steps that remain.
        stakes = (focus * steps.clip(1, 3 * (focus @ steps) + 1) / (2 * size))[nodes]
        anderson = _Anderson(np.sqrt(cells.masses) / (spread[nodes, None] + size))
        history: list[float] = []
        for rounds in range(1, MOST_ROUNDS + 1):
            before = laws[nodes]
            update(order)
            laws[nodes] = after = with_mean(laws[nodes], value[nodes], bounds)
            change = float(stakes @ np.abs(after - before) @ cells.masses)
            if not history or change < unsettled:
                best = after
                unsettled = change
            history.append(unsettled)
            stalled = rounds > PATIENCE and history[-1] > 0.8 * history[-PATIENCE]
            if unsettled < precision or stalled or rounds == MOST_ROUNDS:
                break
            laws[nodes] = anderson.next(before, after)
        laws[nodes] = best
    if not finite.all():
        variance[expected_sum(twice, twice_known @ (1.0 * ~finite), tolerance=1e-6) > 1e-9] = np.inf
    laws = with_mean(np.maximum.accumulate(laws, axis=1), value, bounds)
    work = (chain.size + 2 * (rounds + 1) * len(nodes)) * chain.chance.shape[1]
    return Settled(LawSlice(laws, variance, bounds), risk, unsettled, work)


class _Anderson:
    """Extrapolation from the last few rounds, to where their changes would cancel."""

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights
        self.rounds = 0
        self.changes, self.results = np.zeros((2, MEMORY, weights.size))
        self.products = np.zeros((MEMORY, MEMORY))

    def next(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        slot = self.rounds % MEMORY
        self.rounds = self.rounds + 1
        self.changes[slot] = ((after - before) * self.weights).ravel()
        self.results[slot] = after.ravel()
        self.products[slot] = self.products[:, slot] = self.changes @ self.changes[slot]
        used = min(self.rounds, MEMORY)
        products = self.products[:used, :used]
        blend = np.linalg.solve(
            products + np.diag(1e-8 * products.diagonal() + 1e-300), np.full(used, products[slot, slot])
        )
        return (blend / blend.sum() @ self.results[:used]).reshape(after.shape)
