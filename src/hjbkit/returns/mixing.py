"""The distributional Bellman operator: a node's law is the mixture of the laws of its branches."""

import numpy as np

from hjbkit.returns import cells
from hjbkit.returns.cells import SHARPEST, TAIL, TINY, Layout
from hjbkit.runtime.compilation import inline, kernel

bent = inline(cells.bent)
meeting = inline(cells.meeting)


@kernel
def sweep(
    table: np.ndarray,
    nodes: np.ndarray,
    branches: tuple[np.ndarray, np.ndarray, np.ndarray],
    interpolation: tuple[np.ndarray, np.ndarray, np.ndarray],
    layout: Layout,
    bounds: np.ndarray,
) -> None:
    """Update the cell means of these nodes in turn. Quantile functions are interpolated, and branches mixed."""
    chance, reward, discount = branches
    starts, columns, weights = interpolation
    width = chance.shape[1]
    count = table.shape[1]
    means = np.empty((width, count))
    edges = np.empty((width, count + 1))
    chances = np.empty(width)
    work = np.empty((4, count + 1))
    for node in nodes:
        used, origin = 0, table[node, count // 2]  # which is taken off, to spare digits
        for branch in range(width):
            if chance[node, branch] > 0:
                law = means[used]
                row = node * width + branch
                law[:] = reward[node, branch] - origin
                for entry in range(starts[row], starts[row + 1]):
                    weight = discount[node, branch] * weights[entry]
                    known = table[columns[entry]]
                    for k in range(count):
                        law[k] += weight * known[k]
                if _crosses(law):  # a cubic overshoots beside the edge of an atom
                    stencil = columns[starts[row] : starts[row + 1]]
                    _untangle(
                        law, table, stencil, reward[node, branch] - origin, discount[node, branch], layout.masses, work
                    )
                for k in range(count):
                    law[k] = min(max(law[k], bounds[0] - origin), bounds[1] - origin)
                _find_edges(law, layout, bounds[0] - origin, bounds[1] - origin, work[0], edges[used])
                chances[used] = chance[node, branch]
                used = used + 1
        if used > 1:
            _mix(means[:used], edges[:used], chances, layout, work, table[node])
        for k in range(count):
            table[node, k] = origin + (table[node, k] if used > 1 else means[0, k])


@inline
def _crosses(law: np.ndarray) -> bool:
    crossed = False
    for k in range(1, len(law)):
        crossed |= law[k] < law[k - 1]
    return crossed


@kernel
def _untangle(
    law: np.ndarray,
    table: np.ndarray,
    stencil: np.ndarray,
    reward: float,
    discount: float,
    masses: np.ndarray,
    work: np.ndarray,
) -> None:
    """Make the cells rise again, and keep their mean without moving an atom.

    Each is held within what it was interpolated from, and between the outermost two. Any fall that is left is split.
    """
    count = len(law)
    least, most, rising, room = work
    least[:] = np.inf
    most[:] = -np.inf
    lost = 0.0
    falling = np.inf
    all_room = TINY
    for node in stencil:
        for k in range(count):
            known = reward + discount * table[node, k]
            least[k] = min(least[k], known)
            most[k] = max(most[k], known)
    for k in range(count):
        lost = lost + masses[k] * law[k]
        law[k] = min(max(law[k], least[k]), most[k])
    first = min(law[0], law[-1])
    last = max(law[0], law[-1])
    for k in range(count):
        law[k] = min(max(law[k], first), last)
        rising[k] = max(rising[k - 1], law[k]) if k else law[k]
    for k in range(count - 1, -1, -1):
        falling = min(falling, law[k])
        law[k] = (rising[k] + falling) / 2
        lost -= masses[k] * law[k]
    for k in range(1, count - 1):
        room[k] = min(law[k] - law[k - 1], law[k + 1] - law[k])
        all_room += masses[k] * room[k]
    for k in range(1, count - 1):
        law[k] += min(max(lost / all_room, -0.9), 0.9) * room[k]


@kernel
def _find_edges(
    law: np.ndarray, layout: Layout, lowest: float, highest: float, roots: np.ndarray, edges: np.ndarray
) -> None:
    count = len(law)
    gaps = layout.gaps
    shares = layout.shares
    for k in range(count - 1):
        roots[k + 1] = np.sqrt((law[k + 1] - law[k]) / gaps[k])
    roots[0], roots[count] = roots[1], roots[count - 1]
    for k in range(count - 1):
        edges[k + 1] = law[k] + (law[k + 1] - law[k]) * meeting(shares[k], roots[k], roots[k + 2])
    edges[0] = max(law[0] + TAIL * (law[0] - edges[1]), lowest)
    edges[count] = min(law[-1] + TAIL * (law[-1] - edges[count - 1]), highest)


@kernel
def _mix(
    means: np.ndarray, edges: np.ndarray, chances: np.ndarray, layout: Layout, work: np.ndarray, mixed: np.ndarray
) -> None:
    """At any return z, the mixture's CDF and its mean below z are exact sums over the branches.

    They are taken at guesses of its quantiles, which leaves an error of second order in how far those are off.
    """
    count = len(mixed)
    z, cdf, shortfall, better = work
    z[:] = 0
    for branch in range(len(means)):
        for k in range(count + 1):
            z[k] += chances[branch] * edges[branch, k]
    z[0] = edges[:, 0].min()
    z[count] = edges[:, count].max()
    for _ in range(4):
        cdf[:] = 0
        shortfall[:] = 0
        for branch in range(len(means)):
            _add_branch(means[branch], edges[branch], chances[branch], layout, z, cdf, shortfall)
        cdf[count] = 1
        if _project(z, cdf, shortfall, layout, better, mixed) <= 1e-3 * (better[count * 3 // 4] - better[count // 4]):
            break
        z[1:count] = better[1:count]


@inline
def _add_branch(
    means: np.ndarray,
    edges: np.ndarray,
    chance: float,
    layout: Layout,
    z: np.ndarray,
    cdf: np.ndarray,
    shortfall: np.ndarray,
) -> None:
    levels = layout.levels
    masses = layout.masses
    last = np.uint32(len(means) - 1)
    k = np.uint32(0)
    below = 0.0
    for j in range(1, len(z)):
        while k < last and edges[k + np.uint32(1)] <= z[j]:
            below = below + masses[k] * means[k]
            k = np.uint32(k + 1)
        low = edges[k]
        high = edges[k + np.uint32(1)]
        if z[j] >= high:
            height = 1.0
            inside = z[j] - means[k]
        else:
            scale = 1 / (high - low + TINY)
            knee = min(max((means[k] - low) * scale, SHARPEST), 1 - SHARPEST)
            height, area = bent(max((z[j] - low) * scale, 0.0), knee)
            inside = (high - low) * area
        cdf[j] += chance * (levels[k] + masses[k] * height)
        shortfall[j] += chance * (levels[k] * z[j] - below + masses[k] * inside)


@inline
def _project(
    z: np.ndarray, cdf: np.ndarray, shortfall: np.ndarray, layout: Layout, quantiles: np.ndarray, means: np.ndarray
) -> float:
    """Cell means and quantiles from the exact points. Gives how far off those were."""
    count = len(means)
    j = 0
    before = 0.0
    misfit = 0.0
    for k in range(1, count):
        level = layout.levels[k]
        while j < count - 1 and cdf[j + 1] < level:
            j += 1
        mass = cdf[j + 1] - cdf[j] + TINY
        width = z[j + 1] - z[j]
        excess = width * cdf[j + 1] - (shortfall[j + 1] - shortfall[j])
        share = min(max((level - cdf[j]) / mass, 0.0), 1.0)
        height, area = bent(share, 1 - min(max(excess / (mass * width + TINY), SHARPEST), 1 - SHARPEST))
        total = z[j] * level - shortfall[j] + mass * width * area
        quantiles[k] = z[j] + width * height
        means[k - 1] = (total - before) / layout.masses[k - 1]
        before = total
        misfit += abs((quantiles[k] - z[k]) * (level - cdf[k]))
    means[-1] = (z[count] - shortfall[count] - before) / layout.masses[-1]
    return misfit
