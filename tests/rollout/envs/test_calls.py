"""The calls that an environment gets which is made anew for each episode."""

import pytest

import rollick
from rollout.envs.calls import shortened
from tests.envs import Counter
from tests.helpers import small


class Tuned(Counter):
    calls = 0

    def __init__(self, size=0.0):
        super().__init__()
        self.reward, self.weights = 0.0, {}

    def pay(self, reward):
        Tuned.calls += 1
        self.reward = reward

    def add(self, more):
        self.reward += more

    def weigh(self, key, weight):
        self.weights[key] = weight

    def send(self, message):
        pass


def send(env, call):
    getattr(env, call[0])(*call[1])


@pytest.mark.parametrize(
    ("calls", "kept"),
    [
        ([("pay", 1), ("pay", 2), ("pay", 3)], [2]),
        ([("add", 1), ("add", 1), ("add", 2)], [0, 1, 2]),
        ([("pay", 1), ("pay", 2), ("add", 1), ("add", 1)], [1, 2, 3]),
        ([("weigh", "a", 1), ("weigh", "a", 2), ("weigh", "b", 3)], [1, 2]),
        ([("weigh", 0, 1), ("weigh", 0, 2), ("weigh", 1, 3)], [1, 2]),
        ([("send", 1), ("pay", 1), ("send", 2), ("pay", 2)], [0, 2, 3]),
    ],
)
def test_only_calls_that_later_ones_overwrite_are_left_out(calls, kept):
    calls = [(name, tuple(args)) for name, *args in calls]
    assert shortened(calls, Tuned, send) == [calls[at] for at in kept]


def test_all_calls_stay_where_some_state_cannot_be_read():
    def connected():
        (env := Tuned()).connection = (answer for answer in ())
        return env

    calls = [("pay", (1,)), ("pay", (2,))]
    assert shortened(calls, connected, send) == calls


def test_with_a_drawn_argument_the_calls_grow_with_the_episodes(tmp_path):
    worker, learner = rollick.build(
        "ppo", Tuned, small("ppo", env_args__size={"$uniform": [0, 1]}, unroll=40)
    )
    Tuned.calls = episodes = 0
    for reward in range(1, 21):
        worker.call_envs(("pay", (reward,)), keep=True)
        played = worker.collect(learner.weights())[1].episodes
        episodes += len(played)
        assert played[-1].score == reward * played[-1].length
    assert episodes < Tuned.calls < 3 * episodes
