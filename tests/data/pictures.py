"""The environment of the stored run `run-1/images`."""

import numpy as np
from gymnasium import spaces

from tests.envs import Strict


class Pictures(Strict):
    """That run reads `picture` as an image, `table` as an image too, and `stack` as a vector."""

    def __init__(self):
        seen = spaces.Dict(
            picture=spaces.Box(0, 255, (10, 10, 3), np.uint8),
            table=spaces.Box(-1, 1, (3, 4, 3), np.float32),
            stack=spaces.Box(0, 255, (2, 1, 8, 8), np.uint8),
        )
        super().__init__("branches", "info", seen)
