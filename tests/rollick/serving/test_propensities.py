"""Each answer's propensity is its exact probability, and answers come that often."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

from rollick.serving.messages import Act
from tests.helpers import train
from tests.services import RULES, Client, run_of, table_run, with_scores

SEEN, FAR = [0.1, 0.2, 0.3], [99, 0, 0]
DRAWS = 400


def assert_answers(client, wanted, observation=SEEN, **more):
    """`wanted` has each possible action's probability, keyed by its values as a tuple."""
    assert math.isclose(sum(wanted.values()), 1)
    counts, asked = Counter(), client.service.read(Act(observation=observation, **more))
    alone = [client.service.answer([asked])[0] for _ in range(DRAWS // 4)]
    for answer in alone + client.service.answer([asked] * (DRAWS - len(alone))):
        counts[action := tuple(np.ravel(answer["action"]).tolist())] += 1
        assert answer["propensity"] == pytest.approx(wanted[action], rel=1e-6)
    for action, p in wanted.items():
        assert abs(counts[action] - DRAWS * p) <= 4 * math.sqrt(DRAWS * p * (1 - p))


@pytest.mark.parametrize(
    ("options", "mask", "wanted"),
    [
        ({"greedy": True}, None, [0, 1, 0]),
        ({"greedy": True, "explore": 0.3}, None, [0.1, 0.8, 0.1]),
        ({"greedy": True, "explore": 0.3}, [1, 0, 1], [0.15, 0, 0.85]),
        ({"greedy": False}, None, [0.2, 0.5, 0.3]),
        ({"greedy": False, "explore": 0.6}, None, [0.28, 0.4, 0.32]),
        ({"greedy": False, "explore": 0.5}, [1, 0, 1], [0.45, 0, 0.55]),
    ],
)
def test_greedy_or_sampled_with_masks_and_exploration(three, options, mask, wanted):
    assert_answers(Client(three, **options), {(a,): p for a, p in enumerate(wanted)}, mask=mask)


def test_the_fallback_explores_too(three):
    client = Client(three, greedy=False, explore=0.4, fallback=f"{RULES}:first_legal")
    assert_answers(client, {(1,): 0.8, (2,): 0.2}, FAR, mask=[0, 1, 1])
    client = Client(three, greedy=True, explore=0.4, fallback="random")
    assert_answers(client, {(0,): 0.5, (2,): 0.5}, FAR, mask=[1, 0, 1])


def test_a_script_explores_its_share_of_decisions():
    client = Client(f"{RULES}:sign", env=f"{RULES}:Three", explore=0.3)
    assert_answers(client, {(0,): 0.1, (1,): 0.8, (2,): 0.1}, [5])
    answers = [client.decide([5]) for _ in range(DRAWS)]
    assert abs(sum(answer["explored"] for answer in answers) - 0.3 * DRAWS) < 37
    assert all(answer["explored"] or answer["action"] == 1 for answer in answers)


def test_several_branches_explore_as_one_action(tmp_path):
    run = run_of(tmp_path, spaces.MultiDiscrete([2, 3]), [0.9, 0.1, 0.6, 0.2, 0.2], steps=1)
    drawn = itertools.product(enumerate([0.9, 0.1]), enumerate([0.75, 0.25]))
    wanted = {(a, b): 0.6 * p * q + 0.4 / 4 for (a, p), (b, q) in drawn}
    assert_answers(Client(run, greedy=False, explore=0.4), wanted, mask=[[1, 1], [1, 1, 0]])


def test_q_values_are_sampled_in_the_rewards_units(tmp_path):
    train(tmp_path, "dqn", "tests.envs:Counter", 48, env_args={"reward": 4.0}, dueling=False)
    with_scores(tmp_path, [0, math.log(3) / 4])
    assert_answers(Client(tmp_path, greedy=False), {(0,): 0.25, (1,): 0.75}, [1])


def test_a_table_keeps_to_its_logged_combinations(tmp_path):
    rows = ["x,size,colour,profit", *["1,big,blue,1", "2,big,red,1", "3,small,red,1"] * 3]
    run = table_run(tmp_path, rows, observation="x", action="size,colour")
    with_scores(run, np.log([1, 5, 3, 1]).tolist())  # small and blue would be the likeliest
    logged = ("big", "blue"), ("big", "red"), ("small", "red")
    for greedy, own in (False, [3 / 9, 1 / 9, 5 / 9]), (True, [0, 0, 1]):
        wanted = {action: 0.7 * p + 0.1 for action, p in zip(logged, own, strict=True)}
        assert_answers(Client(run, greedy=greedy, explore=0.3), wanted, [1])


def test_an_absent_row_is_never_explored(tmp_path):
    train(
        tmp_path,
        "ppo",
        f"{RULES}:Items",
        24,
        model__sets=["observation"],
        model__pick="observation",
    )
    client, rows = Client(tmp_path, explore=1), [[1, 1], [0, 0], [2, 1], [0, 0]]
    assert_answers(client, dict.fromkeys([(0,), (2,), (4,)], 1 / 3), rows)
    status, _, error = client.refusal(observation=[[1, 1]] * 1025)
    assert status == 422 and "1,025 rows" in error
    client = Client(tmp_path, fallback="random")
    assert not client.act(rows)["fallback"] and client.act([[1, 1], [1, 8]])["fallback"]


def test_without_a_set_a_row_of_zeros_is_a_choice_like_any_other():
    client = Client("random", env=f"{RULES}:Items", explore=0.5)
    assert_answers(client, {(action,): 0.25 for action in range(4)}, [[1, 1], [0, 0], [2, 1]])


def test_what_has_no_known_probability_gets_none(tmp_path, recurrent):
    assert Client(recurrent, explore=0.5).act(SEEN)["propensity"] is None
    run = run_of(tmp_path, spaces.Discrete(3), algo="rainbow", steps=1)
    assert Client(run, greedy=False).act(SEEN)["propensity"] is None  # by noisy weights
    assert Client(run, greedy=True).act(SEEN)["propensity"] == 1
