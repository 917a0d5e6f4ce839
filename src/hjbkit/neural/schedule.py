"""When training moves on. Each stage has a lower rate and a shorter step, and lasts until its progress ends."""

import os
from typing import NamedTuple

import numpy as np

STAGES = 8
BLOCK = 16
"""Rounds between two looks at the progress."""
FEWEST_BLOCKS, MOST_BLOCKS, MOST_FIRST_BLOCKS = 3, 12, 100


class Schedule(NamedTuple):
    stage: int
    blocks: int  # in this stage
    rounds: int
    loss: float  # of the last block
    watched: np.ndarray  # the value at fixed states
    change: np.ndarray  # in it over the last block
    hurried: bool  # by the time budget

    @classmethod
    def start(cls, states: int) -> "Schedule":
        return cls(0, 0, 0, np.inf, np.zeros(states), np.zeros(states), False)

    @property
    def is_over(self) -> bool:
        return self.stage >= STAGES

    @property
    def is_restless(self) -> bool:
        """Whether the first stage has used up its blocks."""
        return self.blocks >= MOST_FIRST_BLOCKS

    def between(self, first: float, last: float) -> np.float64:
        return np.float64(first * (last / first) ** (self.stage / (STAGES - 1)))

    def after_block(self, loss: float, watched: np.ndarray, blocks_left: float) -> "Schedule":
        """`blocks_left` is how many more the time budget allows."""
        change = watched - self.watched
        # Jitter takes back its last move, and a value that is still on its way repeats it.
        persists = change @ self.change > 0.3 * np.linalg.norm(change) * np.linalg.norm(self.change)
        drifting = persists and np.abs(change).mean() > 3e-4 * np.ptp(watched)
        blocks, most = self.blocks + 1, MOST_BLOCKS if self.stage else MOST_FIRST_BLOCKS + 1
        stays = blocks < FEWEST_BLOCKS or (blocks < most and (drifting or loss < 0.8 * self.loss))
        stage = self.stage + (not stays)
        pressed = int(STAGES - min(blocks_left, STAGES))
        if stays and blocks_left < FEWEST_BLOCKS * (STAGES - 1 - stage) and blocks >= blocks_left / (STAGES - stage):
            pressed = max(pressed, stage + 1)
        hurried, stage = self.hurried or pressed > stage, max(stage, pressed)
        return Schedule(stage, blocks * (stage == self.stage), self.rounds, loss, watched, change, hurried)
