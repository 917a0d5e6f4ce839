"""Q-learning and quantile temporal-difference learning on a table, compiled so that they can be tuned."""

from typing import NamedTuple

import numba
import numpy as np


class World(NamedTuple):
    """Drift -1 or 1. Without noise it is `two-lotteries`; with noise, the walls reflect and x² is the cost."""

    low: float
    high: float
    noise: float
    discount_rate: float
    episode: float


class Settings(NamedTuple):
    atoms: int  # one for Q-learning
    cells: int
    rate: float
    decay: float  # by the end, the rate has fallen by the factor 1 + decay
    epsilon: float
    start: float  # of every entry, which may be optimistic
    hold: float = 0.0  # the time for which a random action is kept up


def train(world: World, settings: Settings, dt: float, steps: int, seed: int) -> np.ndarray:
    """The atoms of each cell and action."""
    return _train(world, settings, dt, steps, np.random.default_rng(seed))


@numba.njit(cache=True)
def _train(world: World, settings: Settings, dt: float, steps: int, random: np.random.Generator) -> np.ndarray:
    atoms = settings.atoms
    cells = settings.cells
    fade = np.exp(-world.discount_rate * dt)
    table = np.full((cells, 2, atoms), settings.start)
    targets = np.empty(atoms)
    scale = cells * (1 - 1e-12) / (world.high - world.low)
    x = 0.0
    age = np.inf
    action = 0
    left = 0.0
    for step in range(steps):
        if age >= world.episode:
            x = random.uniform(world.low, world.high)
            age = 0.0
        here = table[int((x - world.low) * scale)]
        lead = here[1].sum() - here[0].sum()
        if left <= 0 and random.random() < settings.epsilon / max(1, settings.hold / dt):
            left = settings.hold
            action = int(random.random() < 0.5)
        elif left <= 0:
            action = int(random.random() < 0.5 if lead == 0 else lead > 0)
        left -= dt
        x, reward, ended = _step(world, x, 2 * action - 1, dt, random)
        age = np.inf if ended else age + dt
        there = table[int((x - world.low) * scale)]
        best = int(there[1].sum() > there[0].sum())
        rate = settings.rate / (1 + settings.decay * step / steps)
        for k in range(atoms):
            targets[k] = reward + (0 if ended else fade * there[best, k])
        for k in range(atoms):
            below = 0
            for target in targets:
                below += target < here[action, k]
            here[action, k] += rate * (targets[0] - here[action, 0] if atoms == 1 else (k + 0.5 - below) / atoms)
    return table


@numba.njit(cache=True)
def _step(world: World, x: float, u: int, dt: float, random: np.random.Generator) -> tuple[float, float, bool]:
    if not world.noise:
        x += u * dt
        if world.low <= x <= world.high:
            return x, 0.0, False
        return (world.low, random.normal(1, 1), True) if u < 0 else (world.high, random.normal(2, 2**0.5), True)
    parts = int(np.ceil(dt / 0.01))
    reward = 0.0
    for _ in range(parts):
        before = x
        x = x + u * dt / parts + world.noise * np.sqrt(dt / parts) * random.normal()
        x = min(max(x, 2 * world.low - x), 2 * world.high - x)
        reward -= (before**2 + x**2) / 2 * dt / parts
    return x, reward, False
