"""When training moves on. Each stage has a lower rate and a shorter step, and lasts until its progress ends."""

from typing import NamedTuple

import numpy as np

STAGES = 8
BLOCK = 16
"""Rounds between two looks at the progress."""
MOST_BLOCKS = 12
MOST_FIRST_BLOCKS = 60


class Curriculum(NamedTuple):
    first_share: float  # of the time scale that a step takes
    last_share: float
    lateness: float  # 1 lowers the rate by the same factor at each stage; more keeps it high for longer
    fewest_blocks: int  # in a stage


GENTLE = Curriculum(0.2, 0.06, 1, 3)
"""Where nothing switches abruptly, Heun's steps are of second order and may be long."""
ABRUPT = Curriculum(0.1, 0.0125, 2, 5)
"""Kinks and jumps need short steps, and many updates at a high rate to sharpen them."""


class Schedule(NamedTuple):
    stage: int
    blocks: int  # in this stage
    rounds: int
    loss: float  # of the last block
    watched: np.ndarray  # the value at fixed states
    change: np.ndarray  # in it over the last block
    hurried: bool  # by the time budget

    @classmethod
    def start(cls, states: int) -> Schedule:
        return cls(0, 0, 0, np.inf, np.zeros(states), np.zeros(states), False)

    @property
    def is_over(self) -> bool:
        return self.stage >= STAGES

    @property
    def is_restless(self) -> bool:
        """Whether the first stage has used up its blocks."""
        return self.blocks >= MOST_FIRST_BLOCKS

    def between(self, first: float, last: float, lateness: float = 1) -> np.float64:
        return np.float64(first * (last / first) ** (self.stage / (STAGES - 1)) ** lateness)

    def after_block(self, curriculum: Curriculum, loss: float, watched: np.ndarray, blocks_left: float) -> Schedule:
        """`blocks_left` is how many more the time budget allows."""
        change = watched - self.watched
        # Jitter takes back its last move, and a value that is still on its way repeats it.
        persists = change @ self.change > 0.3 * np.linalg.norm(change) * np.linalg.norm(self.change)
        drifting = persists and np.abs(change).mean() > 3e-4 * np.ptp(watched)
        blocks = self.blocks + 1
        most = MOST_BLOCKS if self.stage else MOST_FIRST_BLOCKS + 1
        stays = blocks < curriculum.fewest_blocks or (blocks < most and (drifting or loss < 0.8 * self.loss))
        stage = self.stage + (not stays)
        pressed = int(STAGES - min(blocks_left, STAGES))
        if (
            stays
            and blocks_left < curriculum.fewest_blocks * (STAGES - 1 - stage)
            and blocks >= blocks_left / (STAGES - stage)
        ):
            pressed = max(pressed, stage + 1)
        hurried = self.hurried or pressed > stage
        stage = max(stage, pressed)
        return Schedule(stage, blocks * (stage == self.stage), self.rounds, loss, watched, change, hurried)
