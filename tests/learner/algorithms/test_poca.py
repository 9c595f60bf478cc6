"""MA-POCA against plain loops over the agents that are alive, and on a task with a sacrifice."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rollick
from examples.dungeon import Dungeon
from learner import losses
from learner.algorithms.base import TEAM
from learner.algorithms.poca import members
from policies.policy import Inputs
from policies.spec import AGENT_PART
from tests.helpers import parts, rounds, tensors, train

GAMMA, LAM = 0.9, 0.8


@torch.no_grad()
def judged(model, batch, t, b, alive, agent=None):
    """The value of row `t`, or an agent's baseline, from a team of only those that are `alive`."""
    obs = {
        "observation": batch.obs["observation"][t, b, alive],
        AGENT_PART: torch.tensor(alive)[:, None],
    }
    team, there = model.team, torch.ones(1, len(alive), dtype=torch.bool)
    if agent is None:
        return team.critic.in_reward_units(model.team_features({"group_0": Inputs(obs)}, there))
    features = model.whole_features("group_0", Inputs(obs))
    discrete = batch.discrete[t, b, alive]
    discrete[alive.index(agent)] = 0  # its own action must not matter
    acting = team.embeddings["group_0"].with_action(features, torch.zeros(len(alive), 0), discrete)
    found = team.baseline_features(team.tokens({"group_0": features}, 1), acting[None], there)
    return team.critic.in_reward_units(found)[alive.index(agent)]


def test_an_advantage_is_the_teams_lambda_return_less_the_agents_baseline():
    settings = {"gamma": GAMMA, "lam": LAM, "normalize_advantages": False, "unroll": 45}
    worker, learner = parts("poca", Dungeon, minibatch=135, **settings)
    rounds(worker, learner, 3)
    rows, model = tensors(worker.collect(learner.weights())[0]), learner.model
    batch, learner.update.whole_steps = rows.groups["group_0"], True
    found = learner.update.with_targets(rows, adapt=False)["group_0"].advantages["env"]
    truncations = rows.live[:-1] & ~rows.live[1:] & ~rows.terminated[:-1]
    deaths = batch.terminated.any(2) & ~rows.terminated
    assert truncations.any() and deaths.any() and rows.terminated.any()
    for b in range(3):
        onward = None
        for t in reversed(range(45)):
            if not rows.live[t, b]:
                onward = None
                continue
            alive = np.flatnonzero(batch.live[t, b]).tolist()
            survivors = [agent for agent in alive if not batch.terminated[t, b, agent]]
            value = judged(model, batch, t + 1, b, survivors).item() if survivors else 0
            later = value if onward is None else (1 - LAM) * value + LAM * onward
            onward = batch.reward[t, b].sum().item() + GAMMA * later
            for agent in alive:
                baseline = judged(model, batch, t, b, alive, agent).item()
                assert found[t, b, agent] == pytest.approx(onward - baseline, abs=1e-4)


def test_a_baseline_follows_the_others_actions_and_not_its_own():
    worker, learner = parts("poca", Dungeon, normalize_rewards=False)
    rows, baselines = tensors(worker.collect(learner.weights())[0]), []
    for action in (1, 2):
        rows.groups["group_0"].discrete[0, :, 0] = action
        baselines.append(
            learner.update.with_targets(rows, adapt=False)[TEAM].groups["group_0"].value[0]
        )
    moved = (baselines[0] != baselines[1]).squeeze(2)
    assert moved.tolist() == [[False, True, True]] * 3


def test_the_loss_has_half_of_the_values_error_and_a_quarter_of_the_baselines():
    worker, learner = parts("poca", Dungeon, unroll=30, normalize_rewards=False)
    team = learner.update.whole_batch(tensors(worker.collect(learner.weights())[0]))[TEAM]
    agents, wanted = team.groups["group_0"], []
    for row in np.flatnonzero(team.live):
        own = slice(3 * row, 3 * row + 3)
        errors = (agents.value[own] - team.target[row])[agents.live[own]].square()
        wanted.append(0.5 * (team.value[row] - team.target[row]).square() + 0.25 * errors.mean())
    found, _ = learner.update.loss(TEAM, team)
    assert found.item() == pytest.approx(torch.cat(wanted).mean().item(), rel=1e-4)


def test_no_agent_has_an_advantage_before_the_first_reward():
    worker, learner = parts("poca", Dungeon, unroll=30)
    rows = tensors(worker.collect(learner.weights())[0])
    rows.groups["group_0"].reward.zero_()
    found = learner.update.with_targets(rows, adapt=True)["group_0"]
    assert found.live.any() and not found.advantage[found.live].any()


def test_a_clipped_baseline_gains_nothing_beyond_the_clip():
    baseline, before = torch.tensor([[[0.9], [0.1], [7.0]]]), torch.zeros(1, 3, 1)
    chose = torch.tensor([[True, True, False]])
    found = losses.baseline_loss(baseline, torch.ones(1, 1), before, chose, clip=0.2)
    assert found.item() == pytest.approx((0.8**2 + 0.9**2) / 2)


class Heirs(ParallelEnv):
    """A founder chooses, and dies. Its choice 1 costs it 0.5, and two heirs are then born in place
    of one, under new names. Each is paid 1 for its one step. With `cut`, the founder is truncated.
    """

    def __init__(self, cut=False):
        self.cut, self.names = cut, (f"kin_{number}" for number in itertools.count())

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.are_heirs = [next(self.names)], False
        return {self.agents[0]: [0.0]}, {}

    def step(self, actions):
        ended = dict.fromkeys(actions, True)
        if self.are_heirs:
            self.agents = []
            return {}, dict.fromkeys(actions, 1.0), ended, {}, {}
        ((founder, gives),) = actions.items()
        self.agents, self.are_heirs = list(itertools.islice(self.names, 1 + gives)), True
        obs = {agent: [1.0] for agent in (founder, *self.agents)}
        return obs, {founder: -0.5 * gives}, *(({}, ended) if self.cut else (ended, {})), {}


@pytest.mark.parametrize("cut", [False, True])
def test_the_critic_reads_the_newborn_and_not_those_that_have_left(cut):
    worker, learner = parts("poca", partial(Heirs, cut))
    rows = tensors(worker.collect(learner.weights())[0])
    batch, there = rows.groups["group_0"], members(rows)
    assert (there[:-1] == batch.live).all()
    assert (there[1].sum(1) == 1 + batch.discrete[0, :, 0, 0]).all()


@pytest.mark.parametrize(("algo", "choice"), [("poca", 1), ("ppo", 0)])
def test_only_a_teams_agent_pays_for_what_others_earn_after_its_death(algo, choice, tmp_path):
    train(tmp_path, algo, Heirs, 800, lr=0.01, gamma=1, epochs=2, unroll=16, minibatch=48)
    agent = rollick.load(tmp_path)
    assert agent.act({"kin": [0.0]}, greedy=True)[0] == {"kin": choice}
    if algo == "poca":
        assert agent.value({"a": [1.0], "b": [1.0]}) == pytest.approx({"a": 2, "b": 2}, abs=0.2)
        assert agent.value({"kin": [0.0]})["kin"] == pytest.approx(1.5, abs=0.2)
