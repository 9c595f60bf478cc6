"""`compare` with numbers from `info`, scenarios and limits."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rollick import UsageError
from rollick.cli import cli
from rollick.tools.compare import as_text, compare
from tests.costly import Drivers
from tests.helpers import ROOT, train

BOLD, CAREFUL = f"{__file__}:bold", f"{__file__}:careful"


def bold(obs, mask):
    return 1


def careful(obs, mask):
    return 0


class Shop(gymnasium.Env):
    """Episode n has two steps. Action 1 pays n, and in a `rush`, each fourth, runs out of stock.

    `stockout` comes only when it happens, and `stock` counts down to 10 n.
    """

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, named_at="reset"):
        self.named_at, self.number = named_at, 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, self.named("reset", self.number + 1)

    def step(self, action):
        self.time += 1
        self.number += self.time == 1
        info = {"stock": 10 * self.number + 2 - self.time} | self.named("step", self.number)
        if action and self.number % 4 == 0:
            info["stockout"] = np.True_
        return 0, float(action * self.number), self.time == 2, False, info

    def named(self, at, number):
        return {"scenario": "calm" if number % 4 else "rush"} if at == self.named_at else {}


def shops(num_envs):
    return SyncVectorEnv([partial(Shop, "step")])


@pytest.mark.parametrize("env", [Shop, partial(Shop, "step"), shops])
def test_sums_ends_tails_and_scenarios_are_those_of_the_episodes(env):
    rows = compare([BOLD, CAREFUL], 20, ["stockout", "stock"], env=env)
    row, other = rows
    assert (row["return_mean"], row["worst_tenth"]) == (21, 3)
    assert (row["stockout_mean"], row["info_stockout"], other["stockout_mean"]) == (0.5, 0.25, 0)
    assert (row["stockout_lowest_tenth"], row["stockout_highest_tenth"]) == (0, 2)
    assert (row["stock_mean"], row["info_stock"], row["info_stock_highest_tenth"]) == (
        211,
        105,
        195,
    )
    assert row["info_stock_low"] == pytest.approx(105 - 2.093 * 59.16 / 20**0.5, abs=1.5)
    assert other["stockout_low"] == 0 and other["stockout_high"] == pytest.approx(0.2, abs=0.01)
    calm, rush = row["scenarios"].values()
    assert (rush["episodes"], rush["return_mean"], rush["stockout_mean"]) == (5, 24, 2)
    assert (calm["episodes"], calm["return_mean"], calm["info_stockout"]) == (15, 20, 0)
    lines = [line.split() for line in as_text(rows).splitlines()]
    assert ["stock,", "at", "the", "end"] in [line[:4] for line in lines]
    assert ["rush", BOLD, "5", "24"] in [line[:4] for line in lines]


def test_the_command_takes_several_and_refuses_a_name_that_never_came():
    arguments = ["compare", BOLD, "--env", f"{__file__}:Shop", "--episodes", "4", "--json"]
    done = CliRunner().invoke(cli, [*arguments, "--metric", "stock", "--metric", "stockout"])
    (row,) = json.loads(done.stdout)
    assert (row["info_stock"], row["stockout_mean"]) == (25, 0.5)
    with pytest.raises(UsageError, match=r"had 'stok'.*The nearest is 'stock'"):
        compare([BOLD], 2, ["stok"], env=Shop)


def test_against_an_opponent_a_sum_is_our_own():
    (row,) = compare([BOLD], 2, ["cost"], env=Drivers, opponent="random")
    assert (row["cost_lowest_tenth"], row["cost_highest_tenth"]) == (3, 9)


@pytest.mark.parametrize("limit", [0.5, -1])
def test_the_best_keeps_a_runs_limit_or_comes_closest(limit, tmp_path):
    train(tmp_path, "ppo", f"{ROOT}/tests/costly.py:Risk", 1, constraints__crash=limit)
    rows = compare([BOLD, CAREFUL, str(tmp_path)], 4, greedy=True)
    assert [row["crash_mean"] for row in rows[:2]] == [1, 0]
    assert [row["best"] for row in rows] == [False, True, False]
    assert rows[0]["difference"] == 1 and not rows[0]["within_noise"]
    text = as_text(rows)
    assert f"{BOLD} breaks a limit: crash_mean is 1, over its limit of {limit}." in text
    assert ("None keeps the limits" in text) == (limit < 0)
