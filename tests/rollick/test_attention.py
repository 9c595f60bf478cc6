"""`model.memory: attention` in whole runs, on a task that asks for the cue of some steps ago."""

from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rollick
from learner.inputs import flat, policy_inputs
from policies.errors import UsageError
from rollick.store import checkpoints
from rollick.tools.export import export
from rollout.batch import leaves
from tests.envs import Counter, Strict
from tests.helpers import demonstrate, only, parts, rounds

LAG, LENGTH = 6, 16
ATTENTION = {"model.memory": "attention", "model.memory_window": LAG}


class Echo(gymnasium.Env):
    """Pays for naming the cue of `LAG` steps ago. The best return is 1, and guessing gets 0.5."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues, self.time = self.np_random.integers(2, size=LENGTH + 1), 0
        return self.cues[0], {}

    def step(self, action):
        is_right = self.time >= LAG and action == self.cues[self.time - LAG]
        self.time += 1
        return self.cues[self.time], is_right / (LENGTH - LAG), self.time == LENGTH, False, {}


def score(run):
    return rollick.evaluate(run, 20, env=Echo, greedy=True)["return_mean"]


def learn(out, algo, **settings):
    """On sequences of a third of the lag. It finds the lag at no set time, so it trains on."""
    common = ATTENTION | {"model.memory_size": 16, "model.hidden": [], "threads": 1}
    common |= {"unroll": 2, "envs_per_worker": 64, "minibatch": 128, "gamma": 0.1, "lr": 0.01}
    for steps in 7000, 14_000, 28_000, 56_000:
        options = {"steps": steps, "workers": 0, "out": out, "resume": True}
        rollick.train(algo, Echo, settings=common | settings, **options)
        if score(out) == pytest.approx(1):
            break
    return out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return learn(tmp_path_factory.mktemp("run"), "ppo", epochs=2)


def test_a_recall_that_is_longer_than_unroll_is_learned(run):
    assert score(run) == pytest.approx(1)


def test_so_it_is_from_a_replay_without_burn_in(tmp_path):
    learn(tmp_path, "dqn", burn_in=0, n_step=1, updates_per_step=1 / 48)
    assert score(tmp_path) == pytest.approx(1)


@pytest.mark.cluster
@pytest.mark.parametrize("layout", ["onnx", "unity"])
def test_act_and_an_exported_file_name_the_same_cues(run, layout, tmp_path):
    (path,) = export(run, tmp_path / "policy.onnx", greedy=True, layout=layout)
    session, agent, state = onnxruntime.InferenceSession(path), rollick.load(run), None
    memory = np.zeros((1, *session.get_inputs()[-1].shape[1:]), np.float32)
    cues = np.random.default_rng(0).integers(2, size=LENGTH)
    for time, cue in enumerate(cues):
        if layout == "onnx":
            action, memory = session.run(None, {"observation": cue[None], "state": memory})
        else:
            feed = {"obs_0": np.float32([[cue]]), "action_masks": np.ones((1, 2), np.float32)}
            outputs = ["discrete_actions", "recurrent_out"]
            action, memory = session.run(outputs, feed | {"recurrent_in": memory})
        acted, state = agent.act(cue, state, greedy=True)
        assert action.item() == acted and (time < LAG or acted == cues[time - LAG])
        np.testing.assert_allclose(memory.ravel()[1:-1], state.memory[0], atol=1e-6)


def test_the_window_is_part_of_the_stored_model(run):
    assert checkpoints.latest(run).model_config.memory_window == LAG
    with pytest.raises(UsageError, match="memory_window"):
        rollick.resume(run, steps=10**5, env=Echo, settings={"model.memory_window": LAG + 1})


def test_a_worker_and_a_replay_keep_one_window_for_a_sequence_and_not_for_a_step():
    settings = ATTENTION | {"unroll": 50, "replay_size": 1000, "warmup": 10**6}
    worker, learner = parts("dqn", Counter, **settings)
    batch, replay = only(rounds(worker, learner, 2)), learner.update.replay
    numbers = LAG * (1 + 2 + 1)  # the observation, the action before it, and a flag
    assert batch.memory.shape == (1, 3, 1, numbers)
    assert replay.ring.groups["group_0"].memory.shape == (1000 / 50 + 3, 1, numbers)
    buffer = worker.gatherer.rows.buffers["group_0"]
    assert buffer.memory.slots.shape == (3, 3, numbers)
    assert all(array.shape[-1] != numbers for array in leaves(buffer.rows))


@pytest.mark.parametrize(("burn_in", "is_fresh"), [(LAG, True), (LAG - 1, False)])
def test_a_burn_in_of_the_window_leaves_nothing_of_an_old_encoder(burn_in, is_fresh):
    env = partial(Strict, "discrete", None, spaces.Box(-1, 1, (20,)), 100)
    worker, learner = parts("dqn", env, burn_in=burn_in, warmup=10**6, **ATTENTION)
    rounds(worker, learner, 4)
    inputs = flat(policy_inputs(learner.update.replay.draw(10).rows.groups["group_0"]))
    policy, stale = learner.model.policies["group_0"], torch.ones_like(inputs.memory)
    features = [policy.features(one)[0] for one in (inputs, inputs._replace(memory=stale))]
    assert torch.equal(*(one[10 * burn_in :] for one in features)) == is_fresh


@pytest.mark.parametrize("algo", ["bc", "cql", "dqn"])
def test_logged_sequences_fill_the_window_before_they_count(algo, tmp_path):
    settings = {"data": demonstrate(tmp_path, Echo), "model.memory_window": 40}
    update = parts(algo, Echo, **ATTENTION | settings)[1].update
    assert (update.cloning.data if algo == "bc" else update.data).burn_in == 40
