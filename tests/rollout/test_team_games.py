"""A team's algorithm against another team, whose agents must stay out of its rows."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

import rollick
from examples.skirmish import Skirmish, charge
from learner.inputs import global_state, team_outcome, who_is_there
from tests.helpers import parts, tensors, train

SEEN, CHOICE = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
IS_RED = np.array([True, True, False, False])


class Tug(ParallelEnv):
    """Two steps. Each agent sees its number, from 1, and wins what its side pulls more than the
    other. So all rewards add up to 0, and the state does not say who is who.
    """

    possible_agents, metadata, render_mode = ["red_0", "red_1", "blue_0", "blue_1"], {}, None

    def __init__(self, ending="terminated"):
        self.ending, self.steps = ending, 0

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICE

    def state(self):
        return np.zeros(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.by_agent([[1.0], [2.0], [3.0], [4.0]]), self.by_agent([{}] * 4)

    def by_agent(self, values):
        return dict(zip(self.possible_agents, values, strict=True))

    def step(self, actions):
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.ending == "crash" and self.steps == 2:
            raise ValueError("the rope broke")
        lead = sum(pull if agent.startswith("red") else -pull for agent, pull in actions.items())
        self.agents = self.agents if self.time < 2 else []
        cut = self.ending == "truncated"
        flags = [[self.time == 2 and one] * 4 for one in (not cut, cut)]
        values = [[1.0], [2.0], [3.0], [4.0]], np.where(IS_RED, lead, -lead), *flags, [{}] * 4
        return tuple(map(self.by_agent, values))


class Tugs(VectorEnv):
    """The same as a batched simulator, which begins the next game in the step that ends one."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.single_observation_space = spaces.Tuple([SEEN] * 4)
        self.single_action_space = spaces.Tuple([CHOICE] * 4)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.obs = tuple(np.full((num_envs, 1), n, np.float32) for n in (1, 2, 3, 4))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.obs, {}

    def step(self, actions):
        self.time += 1
        lead = (actions[0] + actions[1] - actions[2] - actions[3])[:, None]
        cut = np.full(self.num_envs, self.time % 2 == 0)
        return self.obs, np.where(IS_RED, lead, -lead), cut & False, cut, {"final_obs": self.obs}


def pull(obs):
    return 1


@pytest.mark.parametrize("algo", ["poca", "mappo", "qmix"])
@pytest.mark.parametrize("env", [partial(Tug, "truncated"), Tugs], ids=["parallel", "batched"])
def test_the_rows_have_our_side_alone_from_its_first_observation_to_its_final_one(algo, env):
    teams = [[0, 1], [2, 3]] if env is Tugs else None
    worker, learner = parts(algo, env, opponents=[pull], teams=teams)
    rows = tensors(worker.collect(learner.weights())[0])
    batch = rows.groups["group_0"]
    games = np.arange(9)[:, None] // 3 + np.arange(3)
    ours = (games % 2 == 0)[..., None] == IS_RED
    assert (who_is_there(batch).numpy() == ours).all()
    assert (batch.obs["observation"].numpy()[..., 0] == ours * [1, 2, 3, 4]).all()
    assert list(global_state(rows)) == ["group_0/observation"]
    pulled = (batch.discrete[..., 0] * batch.live).sum(2)
    assert (team_outcome(rows, 1.0).reward[..., 0] == 2 * (pulled - 2) * rows.live).all()


def test_after_a_crash_the_rows_have_our_next_side():
    worker, learner = parts("poca", partial(Tug, "crash"), opponents=[pull], unroll=4, minibatch=12)
    worker.pool._rng = np.random.default_rng(0)  # as on Ray, where a copy is replaced
    rollout, stats = worker.collect(learner.weights())
    batch = rollout.rows.groups["group_0"]
    assert stats.crashes and batch.first[2].any()
    assert (batch.first[:-1].any(2)[..., None] * batch.live <= batch.first[:-1]).all()
    assert (batch.obs["observation"][:-1, ..., 0][batch.live] > 0).all()


def test_an_opponent_that_waits_for_its_turn_is_not_there():
    worker, learner = parts("qmix", lambda: parallel_to_aec(Tug()), opponents=[pull])
    batch = tensors(worker.collect(learner.weights())[0]).groups["group_0"]
    assert who_is_there(batch)[:8].any(0).tolist() == [list(x) for x in (IS_RED, ~IS_RED, IS_RED)]


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("poca", {"self_play": True}),
        ("mappo", {"self_play": True}),
        ("qmix", {"opponents": "random"}),
    ],
)
def test_a_team_learns_to_beat_the_other_from_both_sides(algo, settings, tmp_path):
    quiet = {"eval__every_steps": 1000, "eval__episodes": 2, "model__memory": "none"}
    train(tmp_path, algo, Tug, 500, lr=0.01, **quiet, **settings)
    assert rollick.evaluate(tmp_path, 4, env=Tug, opponent=pull, greedy=True)["draws"] == 1
    assert rollick.resume(tmp_path, steps=550, env=Tug).metrics["skipped_updates"] == 0


def test_the_scripted_team_of_the_example_beats_random_play():
    assert rollick.evaluate(charge, 40, env=Skirmish, opponent="random")["wins"] > 0.9
