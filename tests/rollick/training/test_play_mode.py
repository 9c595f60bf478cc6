"""Whether a checkpoint is played greedily or by sampling, and that all that plays it follows."""

import dataclasses
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic.tictactoe.tictactoe import raw_env as tictactoe

import rollick
from rollick.store import checkpoints
from rollick.tools.compare import compare
from rollout.episodes import Episode
from rollout.sampling_trial import Trial, sampling_wins
from tests.helpers import assert_same, parts, train

QUICK = {"envs_per_worker": 16, "unroll": 64, "minibatch": 1024, "epochs": 1, "overlap": False}


class Corridor(gymnasium.Env):
    """Three cells that look alike. The second swaps left and right, so no fixed action gets out."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)
    steps = 0

    def __init__(self, limit=100):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        self.at = self.time = 0
        return 0, {}

    def step(self, action):
        Corridor.steps, self.time = Corridor.steps + 1, self.time + 1
        self.at = max(self.at + (1 if (action == 1) != (self.at == 1) else -1), 0)
        return 0, -1.0, self.at == 3, self.time == self.limit, {}


def test_a_policy_that_must_sample_is_sampled_wherever_it_is_played(tmp_path):
    Corridor.steps = 0
    steps = train(run := tmp_path / "run", "ppo", Corridor, 12_000, **QUICK).metrics["steps"]
    assert steps < Corridor.steps < 1.1 * steps
    for best in (False, True):
        assert rollick.evaluate(run, 30, best=best)["return_mean"] > -20
    assert rollick.record(run, 30, tmp_path / "demos")["return_mean"] > -20
    assert compare([str(run)], 30)[0]["return_mean"] > -20
    assert rollick.evaluate(run, 2, greedy=True)["return_mean"] == -100
    agent = rollick.load(run)
    assert {agent.act(0)[0] for _ in range(40)} == set(agent.act_batch([0] * 40)[0]) == {0, 1}
    assert len(set(agent.act_batch([0] * 40, greedy=True)[0])) == 1
    rollick.resume(run, steps=steps + 1)
    assert not rollick.load(run).greedy


def test_trials_during_a_run_change_nothing_that_is_learned_and_evaluation_follows(tmp_path):
    given = {"env_args.limit": 10**9, **QUICK}  # greedy play never ends
    train(tmp_path / "a", "ppo", Corridor, 12_000, **given)
    given |= {"eval.every_steps": 4000, "eval.episodes": 4, "eval.longest": 150}
    assert train(tmp_path / "b", "ppo", Corridor, 12_000, **given).metrics["eval_return_mean"] > -50
    first, second = (checkpoints.latest(tmp_path / name) for name in "ab")
    assert_same(first.learner["model"], second.learner["model"])
    assert not (first.greedy or second.greedy or checkpoints.best(tmp_path / "b").greedy)


def test_a_loop_of_ones_own_saves_the_mode(tmp_path):
    worker, learner = parts("ppo", Corridor, **QUICK)
    for _ in range(12):
        learner.learn(worker.collect(learner.weights())[0])
    assert not rollick.load(rollick.save(learner, tmp_path)).greedy


TRIAL = Trial(seed=0, steps=4000, length=10, longest=20, ceiling=np.inf)


def trial_of(score, trial=TRIAL):
    """Whether sampling wins, and the steps taken. `score(greedy, number)` is an episode's."""
    lengths = []

    def play(greedy, first, count, longest):
        lengths.extend([10] * count)
        return [Episode(0, 10, (score(greedy, first + n),)) for n in range(count)]

    return sampling_wins(trial, play), sum(lengths)


@pytest.mark.parametrize("noise", ["normal", "exponential", "rare"])
def test_noise_alone_rarely_makes_sampling_win_and_costs_few_steps(noise):
    rng = np.random.default_rng(0)
    draw = getattr(rng, noise, lambda: float(rng.random() < 0.1))
    wins, steps = zip(*(trial_of(lambda *_: draw()) for _ in range(150)), strict=True)
    assert np.mean(wins) <= 0.03 and max(steps) <= TRIAL.steps and np.median(steps) < 500


@pytest.mark.parametrize(("lead", "least", "most"), [(0, 0, 0.03), (2, 0.9, 1)])
def test_the_luck_that_teammates_share_counts_once(lead, least, most):
    rng = np.random.default_rng(0)

    def play(greedy, first, count, longest):
        scores = rng.normal(0 if greedy else lead, size=count // 4).repeat(4).tolist()
        return [Episode(0, 10, (x,), team=(first + n) // 4) for n, x in enumerate(scores)]

    trial = dataclasses.replace(TRIAL, together=4, steps=8000)
    assert least <= np.mean([sampling_wins(trial, play) for _ in range(100)]) <= most


def test_a_tie_among_a_few_episodes_does_not_undo_sampling():
    small = dataclasses.replace(TRIAL, steps=100, has_won=True)
    assert trial_of(lambda *_: 0.0, small)[0]
    assert not trial_of(lambda *_: 0.0, dataclasses.replace(small, steps=4000))[0]


class PaidAtTheExit(Corridor):
    def step(self, action):
        obs, _, ended, cut, info = super().step(action)
        return obs, float(ended), ended, cut, info


def test_a_clone_that_trains_greedily_is_still_tried_by_sampling(tmp_path):
    env = partial(PaidAtTheExit, 10)
    with rollick.DemoWriter(demos := str(tmp_path / "demos"), env) as writer:
        writer.add_episode([0] * 4, [1, 0, 1])
    settings = {"bc.demos": demos, "updates_per_step": 0.01, "envs_per_worker": 16}
    train(tmp_path / "run", "bc", env, 15_000, **settings)
    assert rollick.evaluate(tmp_path / "run", 40, env=env)["return_mean"] > 0.3


def test_a_small_lead_shows_through_the_luck_of_the_seeds():
    luck = np.random.default_rng(0).normal(0, 100, 1000)
    assert trial_of(lambda greedy, number: luck[number] - greedy)[0]
    assert not trial_of(lambda greedy, number: luck[number] + greedy)[0]


@pytest.mark.parametrize(("prize", "wins"), [(0.0, True), (50.0, False)])
def test_a_greedy_episode_that_pays_late_is_played_out(prize, wins):
    def play(greedy, first, count, longest):
        whole = Episode(0, 100, (prize,)) if longest >= 100 else Episode(0, longest, (0.0,))
        return [whole if greedy else Episode(0, 10, (1.0,))] * count

    assert sampling_wins(TRIAL, play) == wins
    assert sampling_wins(dataclasses.replace(TRIAL, has_won=True), play) == wins


class Pennies(ParallelEnv):
    """Both show a coin at once. A match pays `a` 1, and `b` what `other` says."""

    possible_agents = ("a", "b")

    def __init__(self, other):
        self.other = other

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents, paid = [], float(actions["a"] == actions["b"])
        return dict.fromkeys(actions, 0), {"a": paid, "b": self.other * paid}, True, False, {}


class Nim(AECEnv):
    """Whoever takes the last of a random number of sticks wins. Few of them may be `shown`."""

    possible_agents = ("a", "b")

    def __init__(self, shown):
        self.shown = shown

    def observation_space(self, agent):
        return spaces.Discrete(10)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return min(self.sticks, self.shown)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "a"
        self.sticks, self.infos = np.random.randint(3, 10), {"a": {}, "b": {}}
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.agent_selection, self.sticks = "ab"[mover == "a"], max(self.sticks - action - 1, 0)
        if not self.sticks:
            self._cumulative_rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = {"a": True, "b": True}
        return None


@pytest.mark.parametrize(
    ("env", "self_play", "hidden"),
    [
        (partial(Pennies, -1), False, True),
        (partial(Pennies, 1), False, False),
        (partial(Nim, 2), True, True),
        (partial(Nim, 2), False, True),
        (partial(Nim, 9), True, False),
        (tictactoe, True, False),
    ],
)
def test_only_rivals_who_do_not_see_everything_are_always_sampled(env, self_play, hidden, tmp_path):
    worker, learner = parts("ppo", env, self_play=self_play, unroll=100)
    assert worker.collect(learner.weights())[1].hidden_information == hidden
    assert rollick.load(rollick.save(learner, tmp_path)).greedy != hidden
