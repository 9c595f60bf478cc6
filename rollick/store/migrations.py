"""What each version of a stored file has changed, and how an earlier one is read today.

Settings that a stored run lacks are in `rollick.config.released`. A network and the replay each
load their own earlier arrays.
"""

from collections.abc import Callable
from typing import Any

from rollick.config.released import with_released_behaviour

Data = dict[str, Any]


def checkpoint(data: Data, version: int) -> Data:
    """Version 2 adds the user's code and the environment's fingerprint.

    Version 3 says how the policy is played. Before it, all were played by their likeliest actions.

    Version 4 adds the range of a continuous action, and a table's scored rows. Where they are
    missing, the range is the bounds, and a table is only a vector.
    """
    earlier = {"code": {}, "fingerprint": "", "greedy": True}
    return earlier | data | {"settings": with_released_behaviour(data["settings"], version)}


def episodes(first_record: Data, version: int, read_appended: Callable[[], list[Any]]) -> list[Any]:
    """Of a demonstrations file. Version 1 has them in its only record, and version 2 appends them.

    Version 3 adds what is known of a cut episode's end, a table's combinations of choices,
    propensities, parts of float64, and each Box's own dtype. Their readers take these as optional.
    """
    return list(first_record["episodes"]) if version == 1 else read_appended()


def sweep_manifest(data: Data) -> Data:
    """Version 2 says in which version the sweep began, since that decides its default metric."""
    return {"begun_in": 1} | data
