"""The tutorial docs/loop.md, as it is written."""

import functools
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rollick
from examples.loop import fares
from tests.helpers import ROOT


def true_return(policy):
    """Exactly, by going through all numbers of buyers."""

    @functools.cache
    def value(days, seats, holiday):
        if not (days and seats):
            return 0.0
        fare = policy({"days": days, "seats": np.float32([seats]), "holiday": holiday})
        mean = fares.BUYERS[holiday][fare]
        chances = [math.exp(-mean) * mean**sold / math.factorial(sold) for sold in range(seats)]
        return sum(
            chance * (fares.FARES[fare] * sold + value(days - 1, seats - sold, holiday))
            for sold, chance in enumerate([*chances, 1 - sum(chances)])
        )

    return sum(value(fares.DAYS, fares.SEATS, holiday) for holiday in (0, 1)) / 2


@pytest.mark.cluster
def test_the_true_return_of_the_served_policy_is_inside_its_estimates_interval(tmp_path):
    shutil.copytree(ROOT / "examples/loop", tmp_path / "examples/loop")
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/loop.md").read_text(), re.DOTALL))
    script = f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    said = subprocess.check_output(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    print(said)
    low, high = map(float, re.search(r"interval is from ([\d.]+) to (\d+\.?\d*)", said).groups())
    served, margin = map(float, re.findall(r"Mean return (\S+) ± (\S+)", said)[-1])
    agent = rollick.load(tmp_path / "runs/fares")
    truth = true_return(lambda obs: agent.act(obs)[0])
    print("The true return is", truth)
    assert true_return(fares.last_minute_sale) < low < truth < high
    assert abs(served - truth) < 2 * margin and "Do not trust" not in said
