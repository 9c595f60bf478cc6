"""Environments in the forms that other libraries give them."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollick
from policies.roles import Roles
from rollout.envs.probe import describe
from tests.batched import Reach, Sb3Walks, Teams, Walk, gymnasium_walks, transitions
from tests.envs import Counter
from tests.helpers import only, parts, rounds, train


class Grouped(Reach):
    """It has these groups, and its final observation those but `lacking`."""

    def __init__(self, num_envs, groups, lacking=""):
        super().__init__(num_envs, final=True)
        self.groups, self.lacking = groups.split(), lacking

    def get_observations(self):
        return dict.fromkeys(self.groups, self.episode_length_buf[:, None].float())

    def step(self, actions):
        *outcome, extras = super().step(actions)
        extras["final_obs"].pop(self.lacking, None)
        return *outcome, extras


def readers(env_spec):
    (spec,) = env_spec.groups.values()
    return [" ".join(part.path[0] for part in some) for some in (spec.seen, spec.privileged)]


@pytest.mark.parametrize(
    ("groups", "named", "wanted"),
    [
        ("policy privileged teacher rnd_state", None, ["policy", ""]),
        ("policy critic teacher", None, ["policy", "critic"]),
        ("actor policy", None, ["actor", "policy"]),
        ("actor policy critic", None, ["actor", "critic"]),
        ("policy critic privileged", ["privileged"], ["policy", "privileged"]),
        ("policy critic", [], ["policy", ""]),
        ("camera critic joints", None, ["camera joints", "critic"]),
    ],
)
def test_rsl_rls_groups_go_to_those_who_read_them_there(groups, named, wanted):
    env_spec = describe("it", Grouped(2, groups), Roles(critic_only=named))
    assert readers(env_spec) == wanted
    assert describe("it", Grouped(2, groups), Roles.of(env_spec.parts)) == env_spec


def test_the_protocol_from_before_rsl_rl_3_is_refused():
    class Old(Reach):
        def get_observations(self):
            return self.place, {"observations": {"critic": self.place}}

    with pytest.raises(rollick.UsageError, match="before rsl_rl 3"):
        describe("it", Old(2))


def test_a_stored_run_that_read_other_groups_still_gets_them():
    stored = describe("it", Grouped(2, "camera teacher")).parts
    found = describe("it", Grouped(2, "camera policy teacher"), Roles.of(stored))
    assert readers(found) == ["camera teacher", ""]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("lacking", "steps"), [("rnd_state", 5), ("critic", 4)])
def test_a_final_observation_needs_only_the_groups_read(lacking, steps, on_device, request):
    if on_device:
        request.getfixturevalue("on_cpu")
    env = partial(Grouped, groups="policy critic rnd_state", lacking=lacking)
    assert only(rounds(*parts("ppo", env), 1)).live[:6, 0].sum() == steps


def test_a_vector_environment_that_does_not_say_when_it_resets_is_refused():
    (env := gymnasium_walks(3, "SameStep")).metadata = {}
    with pytest.raises(rollick.UsageError, match="does not say when it resets"):
        parts("ppo", env)


def test_a_single_environment_that_resets_itself_gives_its_last_state_in_info():
    class Resetting(Counter):
        def step(self, action):
            obs, reward, _, truncated, _ = super().step(action)
            last, obs = obs.copy(), self.reset()[0] if truncated else obs
            return obs, reward, False, truncated, {"final_observation": last}

    batch = only(rounds(*parts("ppo", partial(Resetting, 3, "truncated")), 1))
    assert batch.obs["observation"][:5, 0].ravel().tolist() == [0, 1, 2, 3, 0]


class Queue(gymnasium.Env):
    """One more item waits at each step, until a limit that depends on the copy."""

    action_space = spaces.Discrete(2)

    def __init__(self, env_index, form):
        self.limit, self.form = 1 + env_index, form
        items = spaces.Sequence(spaces.Box(0, 9, (2,)), stack=form == "stacked")
        nested = {"dict": spaces.Dict(items=items), "tuple": spaces.Tuple([items, items])}
        self.observation_space = nested.get(form, items)

    def look(self):
        items = np.full((self.time, 2), self.time, np.float32)
        forms = {"dict": {"items": tuple(items)}, "tuple": (tuple(items),) * 2, "stacked": items}
        return forms.get(self.form, tuple(items))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        return self.look(), 0.0, False, self.time == self.limit, {}


@pytest.mark.parametrize("form", ["alone", "stacked", "dict", "tuple"])
def test_sequences_in_a_vector_environment_give_the_rows_of_single_ones(form):
    def seen(env):
        batch = only(rounds(*parts("ppo", env, unroll=12, model__max_items=4), 1))
        return next(iter(batch.obs.values()))[:8]

    wanted = seen(partial(Queue, form=form))
    assert wanted[:, 2, 0, :, -1].sum(1).tolist() == [0, 1, 2, 3] * 2
    for mode in AutoresetMode:
        makers = [partial(Queue, index, form) for index in range(3)]
        found = seen(partial(SyncVectorEnv, makers, autoreset_mode=mode))
        np.testing.assert_array_equal(found, wanted)


def test_a_simulator_that_cannot_be_seeded_or_asked_for_attributes_is_played():
    class Godot(Sb3Walks):
        first_seed = 0

        def seed(self, seed=None):
            raise NotImplementedError

        def has_attr(self, name):
            raise NotImplementedError

    assert transitions(Godot) == transitions(Walk)


class Squad(gymnasium.Env):
    """As in SMAC, there is one reward: 1 for each of two agents that repeats its own cue."""

    observation_space = action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues = tuple(self.np_random.integers(2, size=2))
        return self.cues, {}

    def step(self, action):
        return self.cues, float(np.equal(action, self.cues).sum()), True, False, {}


def squads(num_envs):
    return SyncVectorEnv([Squad] * num_envs, autoreset_mode="SameStep")


@pytest.mark.parametrize("env", [Squad, squads])
def test_a_tuple_with_one_reward_is_a_team_for_the_algorithms_of_teams(env, tmp_path):
    kinds = {algo: parts(algo, env)[0].env_spec.kind for algo in ("ppo", "mappo", "iql", "vdn")}
    assert kinds == {"ppo": "single", "mappo": "tuple", "iql": "tuple", "vdn": "tuple"}
    train(tmp_path, "qmix", env, 600, lr=0.01, updates_per_step=0.25)
    assert rollick.evaluate(tmp_path, 9, env=env)["return_by_agent"] == {"0": 2, "1": 2}


def test_on_a_device_one_reward_goes_to_every_agent(on_cpu):
    class Shared(Teams):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, torch.stack(rewards).sum(0), *rest

    like, other = rounds(*parts("qmix", Shared), 1).rows.groups.values()
    paid = (like.discrete[..., 0] * torch.tensor([1, 2])).sum(2) + 3 * other.discrete[..., 0, 0]
    assert (like.reward == paid[..., None] * like.live).all() and paid.any()


def test_all_numbers_in_info_are_reported_up_to_a_limit(tmp_path):
    class Talkative(Counter):
        def __init__(self, count):
            super().__init__()
            self.info = {f"n{number}": number for number in range(count)}

        def step(self, action):
            return *super().step(action)[:4], self.info

    last = train(tmp_path / "many", "ppo", partial(Talkative, 1000), 24).metrics
    assert [last[f"info_n{number}"] for number in range(1000)] == list(range(1000))
    with pytest.raises(rollick.RunError, match=r"1,001 numbers.*the most is 1,000"):
        train(tmp_path / "more", "ppo", partial(Talkative, 1001), 24)
