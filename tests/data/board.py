"""The environment of the stored run `run-2/board`."""

from gymnasium import spaces

from tests.envs import Strict


class Board(Strict):
    """It has a choice for each column."""

    def __init__(self):
        super().__init__(spaces.Discrete(4), None, spaces.Box(0, 1, (5, 4, 2)))
