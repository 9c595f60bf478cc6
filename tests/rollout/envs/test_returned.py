"""What `step` and `reset` return is taken in any form with one meaning, or refused by name."""

import struct
import sys
from functools import partial
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec

from policies.parts import BadValue
from rollick import RunError, UsageError
from rollick.loading.environments import find_env
from rollick.tools.check import EnvCheck
from tests.envs import NUMBER, Counter, Pair, Relay, Strict, Turns
from tests.helpers import assert_same, only, parts, rounds, tensors
from tests.policies.test_spaces import spec_of

FIELDS = ("obs", "reward", "terminated", "truncated", "info")


def with_grad(value):
    return torch.tensor(value, dtype=torch.float32, requires_grad=True)


def rewritten(base, **changes):
    """`base`, with each of `changes` applied to that value of every step."""

    class Rewritten(base):
        def step(self, action):
            pairs = zip(FIELDS, super().step(action), strict=True)
            return tuple(changes.get(name, lambda x: x)(value) for name, value in pairs)

    return Rewritten


def each(change):
    return lambda values: {agent: change(value) for agent, value in values.items()}


def gathered(env, algo="ppo"):
    worker, learner = parts(algo, env)
    rollout, rollout_stats = worker.collect(learner.weights())
    return rollout.rows, rollout_stats.episodes


def assert_plays_alike(env, plain, algo="ppo"):
    (rows, episodes), (expected, expected_episodes) = gathered(env, algo), gathered(plain, algo)
    assert_same(rows, expected)
    assert episodes == expected_episodes


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (Counter, {"obs": with_grad, "reward": with_grad, "terminated": torch.tensor}),
        (Counter, {"obs": lambda x: torch.tensor(x).bfloat16(), "reward": np.float16}),
        (Counter, {"obs": lambda x: [with_grad(x[0])], "reward": lambda x: [x]}),
        (Counter, {"obs": lambda x: int(x[0]), "reward": lambda x: np.array([[x]])}),
        (Counter, {"terminated": lambda x: np.array([x]), "truncated": lambda _: None}),
        (Counter, {"terminated": lambda x: [x], "truncated": float, "info": lambda _: None}),
        (Pair, {"reward": with_grad, "terminated": lambda x: np.array([x, x])}),
        (Pair, {"obs": np.array, "truncated": lambda _: None, "info": lambda _: [{}, {}]}),
        (Relay, {"obs": each(with_grad), "reward": each(with_grad), "info": lambda _: None}),
        (Relay, {"terminated": each(lambda x: [x]), "info": each(lambda _: None)}),
        (
            Relay,
            {"reward": lambda x: {a: r for a, r in x.items() if r}, "truncated": lambda _: False},
        ),
    ],
)
def test_a_form_with_one_meaning_gives_the_same_rows(base, changes):
    assert_plays_alike(rewritten(base, **changes), base)


class FourValues(Counter):
    def step(self, action):
        return super().step(action)[:4]


class OnlyObservation(Counter):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class Seedless(Counter):
    def reset(self):
        return super().reset()


class Exiting(Counter):
    def step(self, action):
        sys.exit(0)


class Underived:
    def step(self, action): ...


class Masked(Counter):
    def __init__(self, mask):
        super().__init__()
        self.action_masks = mask


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (FourValues, "returned 4 values, but must return five: observation, reward, terminated"),
        (OnlyObservation, "reset() must return (observation, info)"),
        (Seedless, "Define it as reset(self, *, seed=None, options=None)"),
        (Exiting, "called sys.exit(0), in"),
        (Underived, "Derive that from gymnasium.Env"),
        (rewritten(Counter, terminated=str), "`terminated` is 'False', not True or False"),
        (rewritten(Counter, truncated=lambda _: [False, False]), "`truncated` is [False, False]"),
        (rewritten(Counter, terminated=lambda _: np.nan), "`terminated` is nan"),
        (rewritten(Counter, reward=lambda _: None), "the reward is None, not one number"),
        (rewritten(Counter, reward=lambda _: [1, 2]), "the reward is [1, 2], not one number"),
        (rewritten(Counter, reward=lambda _: 1e300), "1e+300, which is too large for float32"),
        (rewritten(Counter, obs=lambda _: [1e300]), "1e+300, which is too large for float32"),
        (rewritten(Counter, obs=lambda _: None), "observation is None"),
        (rewritten(Counter, obs=lambda x: x + 1j), "observation is not a real number"),
        (rewritten(Counter, info=lambda _: "fine"), "info is 'fine', not a dict"),
        (rewritten(Pair, reward=lambda _: [1, 2, 3]), "not one for each of 2 agents"),
        (rewritten(Relay, reward=lambda _: 1.0), "the rewards are 1.0, not a dict by agent"),
        (rewritten(Relay, reward=lambda _: {0: 1}), "the rewards are keyed by [0], and not by"),
        (partial(Masked, [0, -np.inf]), "the action mask holds -inf: give 1 for legal"),
        (partial(Masked, [1, np.nan]), "the action mask holds nan"),
        (partial(Masked, [1]), "and not a list of the legal ones"),
        (partial(Masked, {1}), "the action mask is not one array of 1 and 0"),
    ],
)
def test_any_other_form_is_refused_by_name_in_training_and_by_check(env, message):
    with pytest.raises((UsageError, RunError)) as caught:
        gathered(env)
    (fault,) = EnvCheck(find_env(env, {})).run().faults.values()
    for said in (str(caught.value), fault):
        assert message in said and "Traceback" not in said


@pytest.mark.parametrize("mask", [[0, 1], lambda: torch.tensor([False, True]), with_grad([0, 1])])
def test_a_mask_may_be_an_attribute_or_a_tensor(mask):
    assert_plays_alike(partial(Masked, mask), partial(Masked, lambda: np.array([0, 1])))


class Buffered(gymnasium.Wrapper):
    """Every copy writes its observation, reward and mask into the same three arrays."""

    arrays: ClassVar = np.zeros(3, np.float32), np.zeros(1), np.zeros(3, bool)

    def step(self, action):
        (obs, reward, mask), returned = self.arrays, self.env.step(action)
        obs[:], reward[:], mask[:] = returned[0], returned[1], returned[4]["action_mask"][0]
        return obs, reward, *returned[2:4], {"action_mask": mask}


def test_arrays_that_copies_share_are_read_before_they_are_overwritten():
    assert_plays_alike(lambda: Buffered(Strict(mask="info")), partial(Strict, mask="info"))


def test_a_parallel_environment_may_reuse_its_dicts_and_empty_ours():
    shared = [{} for _ in FIELDS]

    class Paying(Relay):
        def reset(self, seed=None, options=None):
            self.pay = self.pay if seed is None else seed
            return super().reset()

        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, dict.fromkeys(rewards, self.pay % 1000), *rest

    class Reusing(Paying):
        def step(self, actions):
            for kept, new in zip(shared, super().step(actions), strict=True):
                kept.clear()
                kept.update(new)
            actions.clear()
            return shared

    assert_plays_alike(Reusing, Paying, "mappo")


def test_a_turn_based_environment_may_return_tensors():
    class Tensors(Turns):
        def last(self):
            obs, reward, terminated, truncated, _ = super().last()
            return with_grad(obs), with_grad(reward), torch.tensor([terminated]), truncated, None

    assert_plays_alike(Tensors, Turns)


@pytest.mark.parametrize("data", [{"board": 1}, np.zeros(2), None])
def test_data_in_self_state_is_no_global_state(data):

    class Keeping(Relay):
        state = data

    for make in (Keeping, lambda: BaseParallelWrapper(Keeping())):
        assert gathered(make, "mappo")[0].state == {}


def test_a_state_may_be_a_dict_without_a_space():
    class Described(Relay):
        def state(self):
            return {"time": self.time, "more": [1, 2]}

    state = gathered(Described, "mappo")[0].state
    assert state["state['time']"][:5, 0, 0].tolist() == [0, 1, 2, 3, 4]


def test_a_simulator_with_signed_seeds_gets_one_that_fits():
    class Signed(Counter):
        def reset(self, *, seed=None, options=None):
            struct.pack("i", seed or 0)
            return super().reset(seed=seed)

    worker, _ = parts("ppo", Signed, envs_per_worker=12)
    assert len({env.np_random_seed for env in worker.pool.envs}) == 12


def test_categories_are_whole_numbers_of_any_type():
    spec = spec_of(spaces.Discrete(3))
    assert spec.encode([2.0, True, torch.tensor([1])])["observation"].ravel().tolist() == [2, 1, 1]
    with pytest.raises(BadValue, match=r"is \[1.5\], but its space has whole numbers only"):
        spec.encode([1.5])


def test_pixels_that_bytes_cannot_hold_are_refused():
    spec, ones = spec_of(spaces.Box(0, 255, (8, 8, 3), np.uint8)), np.ones((8, 8, 3))
    assert spec.encode([ones * 127.5])["observation"].max() == 127
    for pixels, message in (ones / 2, "from 0 to 1"), (ones * 300, "300"), (-ones, "from -1"):
        with pytest.raises(BadValue, match=f"has pixels.*{message}"):
            spec.encode([pixels])


class Cornered(gymnasium.Env):
    """Only action 0 is legal. It costs 1, and the episode is truncated at once."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return [0.0], {"action_mask": [1, 0]}

    def step(self, action):
        return [0.0], -1.0, False, True, {"action_mask": [1, 0]}


class CorneredPair(Pair):
    action_space = spaces.Tuple((spaces.Discrete(2), spaces.Discrete(2)))

    def reset(self, *, seed=None, options=None):
        return ([0.0], [0.0]), {"action_mask": [[1, 0], [1, 0]]}

    def step(self, action):
        return ([0.0], [0.0]), [-1, -1], False, True, {"action_mask": [[1, 0], [1, 0]]}


class CorneredParallel(Relay):
    def __init__(self):
        self.possible_agents, self.time = ["a"], 0

    def reset(self, seed=None, options=None):
        self.agents = ["a"]
        return tuple({"a": value} for value in Cornered().reset())

    def step(self, actions):
        self.agents = []
        return tuple({"a": value} for value in Cornered().step(0))


def parallel_to_turns(env):
    env.metadata, env.render_mode = {}, None
    return parallel_to_aec(env)


def cornered_turns():
    return parallel_to_turns(CorneredParallel())


@pytest.mark.parametrize("env", [Cornered, CorneredPair, CorneredParallel, cornered_turns])
def test_the_final_observation_of_a_truncated_episode_keeps_its_mask(env):
    worker, learner = parts("dqn", env)
    batch = only(worker.collect(learner.weights())[0])
    assert batch.live.any() and (batch.mask[1:][batch.live] == [True, False]).all()


@pytest.mark.parametrize("algo", ["dqn", "apex", "r2d2", "iql", "vdn", "qmix", "sac"])
def test_a_time_limit_bootstraps_through_legal_actions_only(algo):
    """The value is -1 / (1 - 0.8). Through the illegal action it would be about -1."""
    env = CorneredParallel if algo in ("iql", "vdn", "qmix") else Cornered
    settings = {"gamma": 0.8, "lr": 0.05, "lr_final": 1, "updates_per_step": 1}
    settings |= {"tau": 1} if algo == "sac" else {"target_every": 3}
    worker, learner = parts(algo, env, **settings)
    rows = tensors(rounds(worker, learner, 24 if algo == "sac" else 16))
    with torch.no_grad():
        (samples,) = learner.update.targets(rows, 8).values()
    found = samples.target[samples.live] * learner.model.q_scale("group_0").unit
    assert found.tolist() == pytest.approx([-5] * 12, abs=0.3)
