"""Small values travel between the driver and the actors as plain pickles.

Ray passes bytes on as they are. Its own serialiser looks at every class in Python, which for a
short rollout costs a tenth of the whole round.
"""

import pickle
from typing import Any

# A value with a larger array is left to Ray, which shares its memory and does not copy it.
LARGEST_ARRAY = 2**16


def packed(value: Any) -> Any:
    """`value` must hold no class of the user's."""
    large: list[pickle.PickleBuffer] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes > LARGEST_ARRAY:
            large.append(buffer)
        return not large

    data = pickle.dumps(value, protocol=5, buffer_callback=is_small)
    return value if large else data


def unpacked(value: Any) -> Any:
    return pickle.loads(value) if type(value) is bytes else value
