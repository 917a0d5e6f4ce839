"""The one solver of a chain's Bellman equation.

Gauss-Seidel sweeps in alternating directions settle a chain whose paths end. Where paths circle,
sweeps crawl, and exact evaluations of the current plan take over: that is policy iteration.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hjbkit.errors import ConvergenceError, ProblemError
from hjbkit.grid.markov.system import LinearSolution, Method
from hjbkit.grid.mesh.measures import window_spread
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.semi_lagrangian.chain import STOP, Chain, DiscretePolicy
from hjbkit.grid.schemes.semi_lagrangian.kernels import sweep
from hjbkit.runtime.threads import CORES, on_all_cores

ROUNDS = 200
HOPELESS = 3e3
"""Without discounting, a cost of this many of the chain's longest ways, at its dearest moves, counts as endless."""


def solve_chain(chain: Chain, precision: float, guess: np.ndarray, feasible: np.ndarray) -> DiscretePolicy:
    """The optimal plan, with values good to `precision` of their range in the window.

    Nodes that are not `feasible` keep the value -inf. The finite `guess` only saves time.
    """
    if not chain.discounted:
        return _from_below(chain, precision, feasible)
    return _iterate(
        chain, DiscretePolicy(np.where(feasible, guess, -np.inf), np.full(chain.size, STOP, np.int32)), precision
    )


def survivors(chain: Chain, feasible: np.ndarray) -> np.ndarray:
    """The nodes among `feasible` from which the chain can stay among them, or end."""
    values = np.append(np.where(feasible, 0, -np.inf), 0)
    choices = np.full(chain.size, STOP, np.int32)
    sweeps = _Sweeps(chain, values, choices)
    while sweeps.next(0.0, 1.0) == np.inf:
        pass
    return values[:-1] > -np.inf


def _from_below(chain: Chain, precision: float, feasible: np.ndarray) -> DiscretePolicy:
    """Undiscounted equations have many solutions, and the value is the least.

    Every node may give up at a huge cost, so each plan on the way up ends. Nodes that stay near
    that cost have the value -inf; the rest is solved again without them.
    """
    if (endless := np.flatnonzero(chain.reward.max(axis=1) == np.inf)).size:
        raise endless_gain(chain.mesh, endless)
    hopeless = (
        HOPELESS * chain.longest_way * max(_largest_finite(chain.reward), _largest_finite(chain.stopping_value), 1e-200)
    )
    while True:
        feasible = survivors(chain, feasible)
        stopping_value = np.where(feasible, np.maximum(chain.stopping_value, -1e3 * hopeless), -np.inf)
        policy = DiscretePolicy(stopping_value, np.full(chain.size, STOP, np.int32))
        policy = _iterate(replace(chain, stopping_value=stopping_value), policy, precision)
        if (endless := np.flatnonzero(policy.values > hopeless)).size:
            raise endless_gain(chain.mesh, endless)
        if np.array_equal(policy.values > -hopeless, feasible):
            return policy
        feasible = policy.values > -hopeless


def _iterate(chain: Chain, policy: DiscretePolicy, precision: float) -> DiscretePolicy:
    values = np.append(policy.values, 0)
    policy = DiscretePolicy(values[:-1], policy.choices)
    sweeps = _Sweeps(chain, values, policy.choices)
    # A change that recurs on every sweep adds up until the discount ends it.
    leaks = 1 - chain.weight[:: max(1, chain.size // 1000), 0].sum(axis=1)
    settled = precision * (min(1e-3, np.quantile(leaks, 0.05)) if chain.discounted else 1e-4)
    change = np.inf
    evaluated = None
    for round_ in range(ROUNDS):
        centre, scale = window_spread(chain.mesh, policy.values)
        before = change
        for _ in range(4):
            while (change := sweeps.next(centre, scale)) == np.inf:
                pass  # -inf is still spreading
            if change <= settled and scale <= 10 * window_spread(chain.mesh, policy.values)[1]:
                return policy
        if evaluated is None and (round_ < 5 or change < 0.3 * before):
            continue
        feasible = policy.values > -np.inf
        own_values, exact = _evaluate(chain, policy)
        policy.values[feasible] = own_values[feasible]
        if evaluated is not None and exact:
            centre, scale = window_spread(chain.mesh, policy.values)
            now = policy.values[feasible]
            if np.all(np.abs(now - evaluated[feasible]) <= precision * (scale + np.abs(now - centre))):
                return policy
        evaluated = policy.values.copy()
    raise ConvergenceError(
        f"The values on {chain.size:,} nodes did not settle in {ROUNDS} rounds of policy iteration. "
        "A larger `discount_rate` or a smaller window makes the problem easier."
    )


def _evaluate(chain: Chain, policy: DiscretePolicy) -> LinearSolution:
    """The values of the policy's choices."""
    system = chain.system(policy)
    if not chain.discounted and (circling := system.closed_classes()).size:
        if system.rhs[circling].sum() > 0:
            raise endless_gain(chain.mesh, circling)
        policy.choices[circling] = STOP  # rounding has let a loop look better than it is
        return _evaluate(chain, policy)
    feasible = policy.values > -np.inf
    found = LinearSolution(np.where(feasible, policy.values, 0), False)
    # From far below, one pass may overshoot, and then a loop would look better than it is.
    for _ in range(1 if chain.discounted else 3):
        before = found.values
        found = system.evaluate(before, 1e-4 if chain.discounted else 1e-6)
        if not found.converged and chain.mesh.space.dim <= 2:  # many slow orbits
            system = replace(system, method=Method.SPARSE_LU)
            found = system.evaluate(before, 0)
        scale = window_spread(chain.mesh, np.where(feasible, found.values, -np.inf))[1]
        if np.abs(found.values - before).max() < 10 * scale:
            break
    return found


class _Sweeps:
    """Sweeps that take the 2^d directions in turn, with a large grid cut into one slab per core."""

    def __init__(self, chain: Chain, values: np.ndarray, choices: np.ndarray) -> None:
        self.chain = chain
        self.values = values
        self.choices = choices
        shape = chain.mesh.shape
        self.length = shape[-1]
        lines = np.arange(0, chain.size, self.length).reshape(shape[:-1] or 1)
        self.slabs = np.array_split(lines, min(CORES, len(lines), 1 + chain.weight.size // 1_000_000))
        self.directions = itertools.cycle(_directions(len(shape)))

    def next(self, centre: float, scale: float) -> float:
        *flips, backwards = next(self.directions)
        chain = self.chain
        # Each slab reads the others as they were, so results do not depend on thread timing.
        copies = [self.values, *(self.values.copy() for _ in self.slabs[1:])]

        def run(k: int) -> float:
            lines = np.flip(self.slabs[k], tuple(np.flatnonzero(flips))).flatten()
            arrays = (chain.reward, chain.successor, chain.weight, chain.stopping_value, copies[k], self.choices)
            return sweep(*arrays, lines, self.length, backwards, centre, scale)

        change = max(on_all_cores(run, range(len(self.slabs))))
        for slab, copy in zip(self.slabs[1:], copies[1:], strict=True):
            part = slice(slab.flat[0], slab.flat[-1] + self.length)
            self.values[part] = copy[part]
        return change


def _directions(dim: int) -> Iterator[tuple[bool, ...]]:
    for flips in itertools.product((False, True), repeat=dim - 1):
        yield (False, *flips)
        yield (True, *(not flip for flip in flips))


def _largest_finite(array: np.ndarray) -> float:
    return max(array.max(), -array.min(where=array > -np.inf, initial=0))


def endless_gain(mesh: TensorMesh, nodes: np.ndarray) -> ProblemError:
    y = mesh.nodes(nodes)
    space = mesh.space
    central = np.abs((y - space.window.mean(axis=0)) / space.width).max(axis=0).argmin()
    return ProblemError(
        f"The problem has no finite value: from {space.describe(y[:, central])} the process can gain for "
        "ever, and nothing is discounted. Give a positive `discount_rate`, or make the process end."
    )
