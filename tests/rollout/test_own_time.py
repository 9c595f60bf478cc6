"""Agents that wait, come and go, and teams of them."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rollick
from learner.inputs import flat, policy_inputs
from rollick import RunError, UsageError
from rollick.demos import file
from rollout.batch import map_arrays
from tests.batched import Teams
from tests.envs import NUMBER, Pair, Turns
from tests.helpers import decisions, parts, rounds, tensors, train

SIGN = spaces.Box(-1, 1, (2,))


class Timetable(ParallelEnv):
    """`fast` chooses at every step, and `slow` at every third. Both are paid the time at each step.

    `listing` says whether `agents` has those that wait. Without `flags`, `slow` is not told the
    end.
    """

    possible_agents = ("fast", "slow")

    def __init__(self, listing=True, ending="terminated", flags=True):
        self.listing, self.ending, self.flags = listing, ending, flags

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.array([10.0 * self.time])

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.look(), {}

    def look(self):
        self.due = ["fast", "slow"] if self.time % 3 == 0 else ["fast"]
        self.agents = list(self.possible_agents if self.listing else self.due)
        return {agent: [float(self.time)] for agent in self.due}

    def step(self, actions):
        assert list(actions) == self.due
        self.time += 1
        obs, over = self.look(), self.time == 7
        told = self.possible_agents if over and self.flags else self.due
        if over:
            obs, self.agents = {agent: [7.0] for agent in told}, []
        flags = [
            dict.fromkeys(told, over and self.ending == x) for x in ("terminated", "truncated")
        ]
        infos = {agent: {"cost": 0.5} for agent in self.possible_agents}
        return obs, dict.fromkeys(self.possible_agents, float(self.time)), *flags, infos


def assert_repeats(found, episode):
    assert len(found) >= 3 * len(episode)
    assert found == (episode * 40)[: len(found)]


@pytest.mark.parametrize("unroll", [1, 2, 5, 16])
@pytest.mark.parametrize("listing", [True, False])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_what_comes_while_an_agent_waits_belongs_to_its_last_action(unroll, listing, ending):
    worker, learner = parts("ppo", partial(Timetable, listing, ending), unroll=unroll, minibatch=1)
    columns, ends = decisions(worker, learner, 48 // unroll), ending == "terminated"
    assert_repeats(columns[0, 0], [(t, t + 1, ends and t == 6, t + 1) for t in range(7)])
    assert_repeats(columns[0, 1], [(0, 1 + 2 + 3, 0, 3), (3, 4 + 5 + 6, 0, 6), (6, 7, ends, 7)])


def test_an_episodes_return_has_the_rewards_of_waiting_and_its_length_the_joint_steps():
    worker, learner = parts("ppo", Timetable)
    rollout, stats = worker.collect(learner.weights())
    assert rollout.steps == 3 * 7
    assert [(one.length, one.returns) for one in stats.episodes] == [(7, (28, 28))] * 3


def test_a_recording_has_the_rewards_of_waiting(tmp_path):
    rollick.record("random", 1, tmp_path / "demos.msgpack", env=Timetable)
    _, (_, slow) = file.read(tmp_path / "demos.msgpack")
    assert slow.reward.tolist() == [6, 15, 7] and slow.terminated


@pytest.mark.parametrize("algo", ["mappo", "qmix"])
def test_a_teams_rows_hold_the_observation_and_action_of_an_agent_that_waits(algo):
    worker, learner = parts(algo, Timetable)
    rows = worker.collect(learner.weights())[0].rows
    slow = map_arrays(lambda array: array[:, 0, 1], rows.groups["group_0"])
    assert rows.state["state"][:, 0, 0].tolist() == [0, 10, 20, 30, 40, 50, 60, 70, 0]
    assert rows.terminated[:, 0].tolist() == [0, 0, 0, 0, 0, 0, 1, 0]
    assert slow.obs["observation"][:, 0].tolist() == [0, 0, 0, 3, 3, 3, 6, 7, 0]
    assert slow.live.tolist() == [1, 0, 0, 1, 0, 0, 1, 0]
    assert slow.waits.tolist() == [0, 1, 1, 0, 1, 1, 0, 0, 0]
    assert slow.reward.tolist() == [1, 2, 3, 4, 5, 6, 7, 0]
    chosen = rows.groups["group_0"].discrete[:, :, 1]
    assert (chosen[:6] == chosen[[0, 0, 0, 3, 3, 3]]).all()


def log_probs_again(policy, batch):
    output = policy.forward(flat(policy_inputs(batch)))
    actions = (torch.cat([a, a[:1]]).flatten(0, 2) for a in (batch.continuous, batch.discrete))
    return policy.log_prob(output, *actions)[0].view(*batch.first.shape, -1)[:-1]


@pytest.mark.parametrize("memory", ["gru", "lstm", "attention"])
@pytest.mark.parametrize("env", [Timetable, Turns])
@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_memory_moves_only_when_an_agent_chooses(algo, env, memory):
    worker, learner = parts(algo, env, model__memory=memory, lr=0.05, unroll=5, minibatch=15)
    rounds(worker, learner, 3)
    weights = learner.weights()
    worker.collect(weights)  # a choice that is carried over was then made with these too
    for _ in range(4):
        (batch,) = tensors(worker.collect(weights)[0]).groups.values()
        again = log_probs_again(learner.model.policies["group_0"], batch)
        torch.testing.assert_close(again[batch.live], batch.log_prob[batch.live], atol=1e-5, rtol=0)


@pytest.mark.parametrize("memory", ["gru", "attention"])
def test_a_burn_in_reads_over_a_slow_agents_padding_without_changing_its_memory(memory):
    settings = {"lr": 1e-30, "normalize_observations": False, "burn_in": 3, "unroll": 5}
    worker, learner = parts("r2d2", Timetable, warmup=10**4, model__memory=memory, **settings)
    rounds(worker, learner, 8)
    policy, replay = learner.model.policies["group_0"], learner.update.replay
    draw = replay.draw(20)
    inputs = policy_inputs(draw.rows.groups["group_0"])
    block = flat(map_arrays(lambda tensor: tensor[:5], inputs))
    reached = policy.features(block)[1].view(20, 2, -1)
    following = replay.following[draw.items]
    is_filled = torch.from_numpy(replay.following[following] != following)
    counts = is_filled[:, None] & ~inputs.first[5]
    assert counts[:, 1].sum() > 5 and inputs.waits[:5, :, 1].any()
    stored = replay.ring.groups["group_0"].memory[following]
    torch.testing.assert_close(reached[counts], stored[counts], atol=1e-6, rtol=0)


class Signals(ParallelEnv):
    """Each agent is shown a sign, and earns 1 for naming it. `slow` chooses at every third step,
    and is paid two steps later. With `to_fast`, its reward goes to the other agent.
    """

    possible_agents = ("fast", "slow")

    def __init__(self, to_fast=False):
        self.to_fast = to_fast

    def observation_space(self, agent):
        return SIGN

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.signs = np.random.default_rng(seed), 0, {}
        self.agents = list(self.possible_agents)
        return self.look(), {}

    def look(self):
        due = self.agents if self.time % 3 == 0 else ["fast"]
        self.signs |= {agent: int(self.rng.integers(2)) for agent in due}
        return {agent: [2.0 * self.signs[agent] - 1, self.time / 6] for agent in due}

    def step(self, actions):
        rewards = {"fast": float(actions["fast"] == self.signs["fast"]), "slow": 0.0}
        if "slow" in actions:
            self.owed = float(actions["slow"] == self.signs["slow"])
        self.time += 1
        if self.time % 3 == 2:
            rewards["fast" if self.to_fast else "slow"] += self.owed
        obs, over = self.look(), self.time == 6
        flags = dict.fromkeys(self.agents, over)
        self.agents = [] if over else self.agents
        return obs, rewards, flags, dict.fromkeys(flags, False), {}


def learned(out, algo, env, steps, **settings):
    quick = {"envs_per_worker": 8, "unroll": 16, "minibatch": 64, "lr": 5e-3, "gamma": 0.9}
    if algo not in ("ppo", "mappo", "poca"):
        quick |= {"replay_size": 4000, "target_every": 20, "model__memory": "none", "n_step": 1}
    return train(out, algo, env, steps, **quick | settings)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "mappo", "poca", "vdn", "qmix"])
def test_an_agent_that_waits_learns_from_its_late_reward(algo, tmp_path):
    env = partial(Signals, to_fast=algo not in ("ppo", "dqn"))
    learned(tmp_path, algo, env, 5000, model__memory="none")
    assert rollick.evaluate(tmp_path, 20, env=env, greedy=True)["return_mean"] == (6 + 2) / 2


class Traffic(ParallelEnv):
    """At each step `rate` cars come under new names, and each stays for two choices. A car is paid
    for naming its sign. With `vans`, every fourth has other spaces.
    """

    def __init__(self, rate=1, vans=False, listed=0):
        self.rate, self.vans = rate, vans
        if listed:
            self.possible_agents = [f"car_{number}" for number in range(listed)]

    def observation_space(self, agent):
        return SIGN if agent.startswith("car") else spaces.Box(-1, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.numbers = np.random.default_rng(seed), 0, itertools.count()
        self.ages, self.signs = {}, {}
        self.admit(1 + self.vans)
        return self.look(), {}

    def admit(self, count):
        for number in itertools.islice(self.numbers, count):
            self.ages[f"{'van' if self.vans and number % 4 == 1 else 'car'}_{number}"] = 0
        self.agents = [agent for agent, age in self.ages.items() if age < 2]

    def look(self):
        self.signs = {agent: int(self.rng.integers(2)) for agent in self.ages}
        seen = {agent: [2.0 * sign - 1, self.ages[agent] / 2] for agent, sign in self.signs.items()}
        return {agent: x + [0.0] * agent.startswith("van") for agent, x in seen.items()}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        rewards = {agent: float(action == self.signs[agent]) for agent, action in actions.items()}
        self.time += 1
        self.ages = {agent: self.ages[agent] + 1 for agent in self.agents}
        self.admit(self.rate * (self.time < 5))
        ended = {agent: age == 2 for agent, age in self.ages.items()}
        return self.look(), rewards, ended, dict.fromkeys(ended, False), {}


@pytest.mark.parametrize("unroll", [1, 3, 16])
def test_every_agent_that_is_born_has_its_own_two_steps(unroll):
    worker, learner = parts("ppo", partial(Traffic, rate=3), unroll=unroll, minibatch=3)
    columns = decisions(worker, learner, 48 // unroll)
    assert len(columns) == 3 * 9  # six are there at once, and three have just ended
    for rows in columns.values():
        assert_repeats([(row[1], row[3], row[5]) for row in rows], [(0, 0, 0.5), (0.5, 1, 1)])


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        (
            "ppo",
            partial(Traffic, rate=2, vans=True),
            {"model__memory": "gru", "model__clock": True},
        ),
        ("dqn", partial(Traffic, rate=2, listed=100), {}),
        ("mappo", Traffic, {"model__memory": "none"}),
    ],
)
def test_agents_under_new_names_learn_and_then_play_in_any_number(algo, env, settings, tmp_path):
    learned(tmp_path, algo, env, 4000, **settings)
    busier = partial(env, rate=9)
    result = rollick.evaluate(tmp_path, 5, env=busier, greedy=True)
    assert result["return_mean"] == 2
    actions, _ = rollick.load(tmp_path).act({"any": [-1, 0], "name": [1, 0]}, greedy=True)
    assert actions == {"any": 0, "name": 1}


@pytest.mark.parametrize("algo", ["bc", "cql"])
def test_agents_under_new_names_are_recorded_and_learned_from(algo, tmp_path):
    env, logs = partial(Traffic, rate=2, vans=True), tmp_path / "logs.msgpack"
    assert rollick.record(lambda obs: int(obs[0] > 0), 10, logs, env=env)["return_mean"] == 2
    settings = {"data": str(logs), "model.hidden": [16], "lr": 1e-2, "minibatch": 32}
    rollick.train(algo, steps=200, workers=0, out=tmp_path / "run", settings=settings)
    assert rollick.evaluate(tmp_path / "run", 3, env=env, greedy=True)["return_mean"] == 2


def test_a_team_that_outgrows_its_networks_is_refused():
    worker, learner = parts("qmix", partial(Traffic, rate=9))
    with pytest.raises(RunError, match="List all agents in `possible_agents`"):
        worker.collect(learner.weights())


class Armies(Signals):
    """`size` agents of each colour choose once. The red are paid for 0, and the blue for 1."""

    def __init__(self, size=2, colours=("red", "blue")):
        self.possible_agents = [f"{colour}_{n}" for colour in colours for n in range(size)]

    def state(self):
        return np.zeros(len(self.possible_agents))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: [0.0, 0.0] for agent in self.agents}, {}

    def step(self, actions):
        rewards = {a: float(x == a.startswith("blue")) for a, x in actions.items()}
        self.agents = []
        return {}, rewards, dict.fromkeys(actions, True), {}, {}


@pytest.mark.parametrize("algo", ["ppo", "qmix"])
def test_on_a_larger_map_a_new_agent_plays_as_one_of_its_kind(algo, tmp_path):
    learned(tmp_path, algo, Armies, 2000)
    larger = partial(Armies, 7)
    result = rollick.evaluate(tmp_path, 2, env=larger, greedy=True)
    assert result["return_by_agent"] == dict.fromkeys(larger().possible_agents, 1)
    assert rollick.evaluate(tmp_path, 2, env=larger, greedy=True, opponent=tmp_path)["draws"] == 1
    agent = rollick.load(tmp_path)
    assert agent.act({"blue_40": [0, 0]}, greedy=True)[0] == {"blue_40": 1}
    with pytest.raises(UsageError, match="There is no agent 'green_0'"):
        agent.act({"green_0": [0, 0]})
    with pytest.raises(UsageError, match="groups of agents"):
        rollick.evaluate(tmp_path, 1, env=partial(Armies, 2, ("red", "green")))


class PairWithState(Pair):
    def reset(self, **options):
        self.moves = 0
        return super().reset(**options)

    def step(self, action):
        self.moves += 1
        return super().step(action)

    def state(self):
        return [self.moves + 5.0]


class TurnsWithState(Turns):
    def state(self):
        return [self.moves + 5.0]


class TeamsWithState(Teams):
    def __init__(self, num_envs, final_state=True):
        super().__init__(num_envs)
        self.final_state = final_state

    def state(self):
        return self.time + 5

    def step(self, actions):
        last = {"final_state": self.time + 6} if self.final_state else {}
        *values, info = super().step(actions)
        return *values, info | last


@pytest.mark.parametrize("algo", ["mappo", "qmix"])
@pytest.mark.parametrize(
    ("env", "on_device", "states"),
    [
        (PairWithState, False, [5, 6] * 4 + [5]),
        (TurnsWithState, False, [5, 6, 7, 8, 9, 10, 11, 12, 5]),
        (TeamsWithState, False, [5, 6, 7] * 3),
        (TeamsWithState, True, [5, 6, 7] * 3),
    ],
)
def test_the_state_reaches_a_teams_network_on_every_protocol(algo, env, on_device, states, request):
    if on_device:
        request.getfixturevalue("on_cpu")
    worker, learner = parts(algo, env)
    rollout, _ = worker.collect(learner.weights())
    assert rollout.rows.state["state"][:, 0, 0].tolist() == states
    rounds(worker, learner, 3)
    (encoder,) = (learner.model.team or learner.model.mixer).encoder.parts
    assert learner.updates and 5 <= encoder.normalizer.center <= 11


def test_a_truncation_with_no_final_state_is_not_bootstrapped_from():
    worker, learner = parts("mappo", partial(TeamsWithState, final_state=False))
    rows = worker.collect(learner.weights())[0].rows
    assert rows.live[:6, 0].tolist() == [1, 0, 0, 1, 0, 0] and not rows.terminated.any()
    assert not rows.groups["group_0"].live[1, 0].any()
