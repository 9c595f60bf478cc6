"""What a step carries to a user's update, an update with no critic, and a user's memory."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch import nn

import rollick
from rollick import RunError, UsageError, extend
from rollick.tools.export import export
from rollout import worker
from tests.batched import Sb3Walks, TensorWalks, Walk, gymnasium_walks
from tests.envs import NUMBER, Counter
from tests.helpers import ROOT, metrics, only, parts, rounds, train
from tests.rollick.algorithms.quiz import Quiz, Rules, Wage
from tests.rollout.test_own_time import Timetable

GRPO = f"{ROOT}/examples/grpo.py:GRPO"
NEXT_OBSERVATION = f"{ROOT}/examples/next_observation.py:NextObservation"


class Kept(extend.Loss):
    """Keeps the samples that it is given."""

    def __init__(self, policy):
        super().__init__(policy)
        self.samples = []

    def forward(self, output, samples):
        self.samples.append(samples)
        return 0 * output.scores[:, 0].clamp(min=-1)


def kept(algo, env, **settings):
    worker, learner = parts(algo, env, losses=[Kept], **settings)
    rounds(worker, learner, 3)
    (loss,) = learner.step.added["group_0"].values()
    assert loss.samples
    return loss.samples


@pytest.mark.parametrize("algo", ["ppo", "pqn", "dqn", "r2d2", "sac"])
@pytest.mark.parametrize(
    "env",
    [
        Walk,
        Sb3Walks,
        *(partial(gymnasium_walks, mode=mode) for mode in ("NextStep", "SameStep", "Disabled")),
    ],
)
def test_a_loss_gets_each_steps_reward_successor_start_end_and_info(algo, env):
    assert_whole_steps(kept(algo, env, info=["n"]))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_and_so_it_does_from_a_device(mode, monkeypatch):
    monkeypatch.setattr(worker, "acting_device", lambda *_: torch.device("cpu"))
    assert_whole_steps(kept("ppo", partial(TensorWalks, mode=mode), info=["n"]))


def assert_whole_steps(found):
    for samples in found:
        live, at = samples.live, "observation['at']"
        copy, episode, time = samples.inputs.obs[at][live].T
        assert (samples.next_obs[at][live, 2] == time + 1).all()
        assert (samples.info["n"][live] == time + 1).all()
        assert (samples.reward[live] == time + 1 + samples.discrete[live, 0] / 4).all()
        assert (samples.first[live] == (time == 0)).all()
        is_last = time == (copy + episode) % 4
        assert (samples.terminated[live] == (is_last & (episode % 2 == 1))).all()


def test_entries_of_info_add_up_while_an_agent_waits():
    worker, learner = parts("ppo", Timetable, info=["cost"])
    batch = only(worker.collect(learner.weights())[0])
    assert batch.info["cost"][:3, 0].T.tolist() == [[0.5] * 3, [1.5, 1.5, 0.5]]


class Telling(Counter):
    def __init__(self, info):
        super().__init__()
        self.info = info

    def step(self, action):
        return *super().step(action)[:4], self.info


def tellers(num_envs, info):
    return SyncVectorEnv([partial(Telling, info)] * num_envs)


@pytest.mark.parametrize("make", [Telling, tellers])
def test_an_entry_may_be_an_array_and_a_wrong_one_is_refused_by_name(make):
    def collect(info, named):
        worker, learner = parts("ppo", partial(make, info=info), info=named)
        return only(worker.collect(learner.weights())[0]).info

    assert collect({"to": np.eye(2)}, [{"to": [2, 2]}])["to"][0, 0, 0].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(RunError, match=r"info\['cost'\] is missing"):
        collect({"kost": 1.0}, ["cost"])
    with pytest.raises(RunError, match=r"has shape \(2,\), but the setting `info` says \(\)"):
        collect({"cost": np.ones(2)}, ["cost"])
    with pytest.raises(RunError, match=r"info\['cost'\] (holds NaN|is missing or not finite)"):
        collect({"cost": np.nan}, ["cost"])


def test_each_stream_has_its_own_advantage_in_its_own_units():
    settings = {"rewards.wage": {"signal": Wage, "weight": 0.1}, "gamma": 0.0, "epochs": 1}
    env = partial(Counter, reward=40.0)
    worker, learner = parts("ppo", env, losses=[Kept], center_values=False, **settings)
    for parameter in learner.model.critics["group_0"].parameters():
        parameter.data.zero_()
    rounds(worker, learner, 1)
    (samples,) = learner.step.added["group_0"]["kept_loss"].samples
    for name, wanted in ("env", 40), ("wage", 1):
        assert samples.advantages[name][samples.live].tolist() == pytest.approx([wanted] * 18)


class Doubling(extend.Policy):
    has_q_values = True

    def split(self, raw):
        return raw, raw[:, :0], raw[:, :0]

    def extras(self, output):
        return {"twice": 2 * output.features, "best": output.scores.argmax(1)}


class Checking(extend.ReplayUpdate):
    def next_value(self, group, inputs):
        return self.target.q_values(group, inputs).amax(1)

    def loss(self, group, samples):
        wrong = samples.extras["twice"][:, 0] != 2 * samples.inputs.obs["observation"][:, 0]
        assert samples.extras["best"].dtype == torch.int64
        q = self.model.q_values(group, samples.inputs).gather(1, samples.discrete)[:, 0]
        stats = {"wrong": wrong.float(), "twice": samples.extras["twice"][:, 0]}
        return samples.mean((q - samples.target).square()), stats


WITH_EXTRAS = extend.Algorithm(
    settings=extend.ReplaySettings, update=Checking, data="replay", head=Doubling
)


def test_a_policys_extras_pass_through_the_replay_and_its_checkpoint(tmp_path):
    algo, env = f"{__file__}:WITH_EXTRAS", partial(Telling, {"cost": 1.0})
    first = train(tmp_path, algo, env, normalize_observations=False).metrics
    again = rollick.resume(tmp_path, steps=first["steps"] + 10, env=env).metrics
    assert again["updates"] > first["updates"]  # so the replay was kept
    for line in first, again:
        assert line["wrong"] == 0 and 1 < line["twice"] < 3
    more = {"steps": again["steps"] + 10, "env": env, "settings": {"info": ["cost"]}}
    assert rollick.resume(tmp_path, **more).metrics["updates"] == again["updates"]  # and now not


class Lottery(gymnasium.Env):
    """A start pays up to 1,000 whatever is done, and each of up to three right answers pays 1."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck, self.left = self.np_random.uniform(0, 1000), self.np_random.integers(1, 4)
        return self.look(), {}

    def look(self):
        self.sign = self.np_random.integers(2)
        return [2.0 * self.sign - 1]

    def step(self, action):
        reward, self.luck, self.left = self.luck + (action == self.sign), 0.0, self.left - 1
        return self.look(), reward, self.left == 0, False, {}


def test_with_episodes_per_start_a_column_is_one_whole_episode_and_neighbours_begin_alike():
    worker, learner = rollick.build(GRPO, Lottery, {"unroll": 4, "minibatch": 64})
    lucks = []
    for _ in range(2):
        rollout, stats = worker.collect(learner.weights())
        batch = only(rollout)
        assert (batch.first.sum(0) == 1).all() and (batch.terminated.sum(0) == 1).all()
        assert len(stats.episodes) == 16 and rollout.steps == batch.live.sum()
        by_start = (batch.reward[0] % 1).reshape(4, 4)
        assert np.ptp(by_start, axis=1).max() < 1e-3
        lucks += by_start[:, 0].tolist()
    assert len(set(lucks)) == 8


def test_the_example_with_no_critic_sees_through_the_luck_of_a_start(tmp_path):
    settings = {"unroll": 4, "minibatch": 64}
    rollick.train(GRPO, Lottery, steps=1500, workers=0, out=tmp_path, settings=settings)
    agent = rollick.load(tmp_path)
    for sign in (0, 1):
        assert torch.tensor(agent.logits([2.0 * sign - 1])).softmax(0)[sign] > 0.95


def test_an_episode_that_does_not_fit_is_refused():
    worker, learner = rollick.build(GRPO, partial(Counter, 9), {"unroll": 8, "minibatch": 64})
    with pytest.raises(RunError, match="An episode is longer than `unroll`"):
        worker.collect(learner.weights())
    with pytest.raises(UsageError, match="cannot seed its copies"):
        rollick.build(GRPO, partial(gymnasium_walks, mode="NextStep"))
    with pytest.raises(UsageError, match="multiple of `episodes_per_start`"):
        rollick.build(GRPO, Lottery, {"envs_per_worker": 6})


class Steps(gymnasium.Env):
    """It shows a place, which the action moves by 1, and a coin, which nothing can foresee."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = 0, 0
        return self.look(), {}

    def look(self):
        return [self.place, self.np_random.choice([-0.5, 0.5])]

    def step(self, action):
        self.place, self.time = self.place + 2 * action - 1, self.time + 1
        return self.look(), 0.0, self.time == 3, False, {}


def test_the_example_predicts_all_of_the_next_observation_but_chance(tmp_path):
    settings = {"losses": [NEXT_OBSERVATION], "normalize_observations": False, "lr": 1e-2}
    train(tmp_path, "ppo", Steps, 3000, envs_per_worker=32, minibatch=128, epochs=4, **settings)
    losses = [line["next_observation_loss"] for line in metrics(tmp_path)]
    assert losses[0] > 0.25 and losses[-1] == pytest.approx(0.5**2 / 2, abs=0.01)


class Leaky(nn.Module):
    def __init__(self, inputs, memory_size, keep=0.5):
        super().__init__()
        self.keep, self.write = keep, nn.Linear(inputs, memory_size)

    def forward(self, x, memory):
        return 2 * memory, self.keep * memory + self.write(x).tanh()


@pytest.mark.parametrize("algo", ["ppo", "r2d2"])
def test_a_users_memory_learns_to_recall_and_is_stored_with_the_run(algo, tmp_path):
    env = partial(Quiz, Rules("discrete", "vector", "none", "custom", "terminated"))
    settings = {"model.memory": f"{__file__}:Leaky", "model.memory_args.keep": 0.25, "lr": 1e-2}
    train(tmp_path / "run", algo, env, 2000, envs_per_worker=8, **settings)
    assert rollick.evaluate(tmp_path / "run", 20, env=env, greedy=True)["return_mean"] == 4
    assert rollick.load(tmp_path / "run")._model.policies["group_0"].core.module.keep == 0.25
    if algo == "ppo":  # the export checks the graph against `act`
        export(str(tmp_path / "run"), str(tmp_path / "policy.onnx"))


class Forgetful(Leaky):
    def forward(self, x, memory):
        return x, memory[:, :1]


def test_a_memory_of_another_size_is_refused():
    with pytest.raises(UsageError, match=r"must return \[N, features\] and \[N, 8\]"):
        parts("ppo", Counter, model__memory=f"{__file__}:Forgetful")
