"""Recognises the data that a run learned from, whatever their name is now."""

import zlib
from typing import NamedTuple

import numpy as np

from policies.spec import Spec
from rollout.batch import Demos


class Fingerprint(NamedTuple):
    """The checksum of the first `rows`, so data are still known after more were added."""

    rows: int
    checksum: int

    def matches(self, demos: Demos, spec: Spec) -> bool:
        return self == fingerprint_of(demos, spec, self.rows)


def fingerprint_of(demos: Demos, spec: Spec, rows: int | None = None) -> Fingerprint:
    """It leaves out continuous actions, which a run may rescale, and sets, which it may pad."""
    of_sets = {name for p in spec.parts if p.kind == "set" for name in (p.name, p.present)}
    obs = [demos.obs[part.name] for part in spec.parts if part.name not in of_sets]
    checksum = 0
    for array in (*obs, demos.first, demos.discrete, demos.reward):
        checksum = zlib.crc32(np.ascontiguousarray(array[:rows]).data, checksum)
    return Fingerprint(len(demos.first[:rows]), checksum)
