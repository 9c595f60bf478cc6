"""Reward signals, and the streams that carry them to each algorithm."""

from functools import cache, partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from learner.returns import across_episodes, gae
from rollick import UsageError, algorithms
from tests.envs import NUMBER, Counter, Crowd, Strict
from tests.helpers import (
    DISTINCT,
    ROOT,
    assert_same,
    demonstrate,
    parts,
    rounds,
    small,
    tensors,
    train,
)

VISITS = f"{ROOT}/examples/visit_counts.py:VisitCounts"


class Fixed(rollick.RewardSignal):
    def __init__(self, spec, pays=1.0, novelty=False):
        super().__init__(spec)
        self.pays, self.novelty = pays, novelty

    def reward(self, steps):
        return torch.full(steps.live.shape, self.pays)


def every_stream(demos):
    gail = {"demos": demos, "vail": True}
    return {"curiosity": {}, "rnd": {}, "gail": gail, "visits": {"signal": VISITS}}


def signal_of(learner):
    ((source,),) = learner.streams.sources.values()
    return source.signal


def steps_of(learner, rollout):
    ((group, batch),) = tensors(rollout).groups.items()
    return learner.streams._steps(group, batch)


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """Gives an environment with its demonstrations, which are recorded once."""

    @cache
    def of(agents, action):
        env = partial(agents, action, "info", "nested")
        return env, demonstrate(tmp_path_factory.mktemp("shown"), env)

    return of


@pytest.mark.parametrize(("agents", "memory"), [(Strict, "none"), (Crowd, "gru")])
@pytest.mark.parametrize("algo", DISTINCT)
def test_every_algorithm_takes_every_stream_and_cloning(algo, agents, memory, shown, tmp_path):
    action = "branches" if "continuous" in algorithms.ALGORITHMS[algo].refuses else "hybrid"
    env, demos = shown(agents, action)
    settings = {"rewards": every_stream(demos), "bc.demos": demos, "model.memory": memory}
    last = train(tmp_path / "run", algo, env, steps=60, **settings).metrics
    losses = "curiosity_inverse", "curiosity_forward", "rnd_prediction", "gail_discriminator", "bc"
    assert all(last[f"{name}_loss"] > 0 for name in losses) and last["skipped_updates"] == 0
    assert all(last[f"{name}_reward"] > 0 for name in ("env", *every_stream(demos)))


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_the_signals_are_saved_and_take_the_same_update_afterwards(algo, tmp_path):
    rewards = every_stream(demonstrate(tmp_path, Strict))
    saved = {} if algo == "ppo" else {"save_replay": True}
    (worker, learner), (_, other) = (
        parts(algo, Strict, rewards=rewards, seed=seed, **saved) for seed in (0, 1)
    )
    rollout = rounds(worker, learner, 4)
    other.restore(learner.state())
    assert_same(learner.state()["streams"], other.state()["streams"])
    gradients = []
    for one in (learner, other):
        torch.manual_seed(0)
        gradients.append(one.compute_gradients(rollout))
    assert_same(*gradients)


def test_each_stream_has_its_own_value_and_discount_and_the_return_stays_the_environments(tmp_path):
    own = {"signal": Fixed, "args": {"pays": 3.0}, "gamma": 0.5, "weight": 7}
    env = partial(Counter, 1, "truncated", blind=True)
    last = train(tmp_path, "ppo", env, 1500, gamma=0.8, lr=0.02, rewards={"own": own}).metrics
    values = rollick.load(tmp_path).act_batch([np.zeros(1)])[2]["values"]
    assert values == {"env": pytest.approx(5, rel=0.1), "own": pytest.approx(6, rel=0.1)}
    assert last["return_mean"] == 1 and last["own_reward"] == 3


def test_replay_learns_the_weighted_sum(tmp_path):
    rewards = {"env": {"weight": 2}, "own": {"signal": Fixed, "args": {"pays": 3.0}, "weight": -1}}
    train(tmp_path, "dqn", partial(Counter, 1), 600, lr=0.02, updates_per_step=0.5, rewards=rewards)
    assert rollick.load(tmp_path).value(np.zeros(1)) == pytest.approx(-1, abs=0.05)


def test_value_flows_across_an_episodes_end_as_if_its_final_row_were_not_there():
    reward, value = torch.rand(6), torch.rand(7)
    live, discount = torch.arange(6) != 2, torch.full((6,), 0.9)
    bridged = gae(*across_episodes(reward, discount, value, live, 0.8, ~live))
    kept = torch.arange(7) != 2
    plain = gae(reward[live], discount[live], value[kept], live[live], 0.8)
    torch.testing.assert_close(bridged[live], plain)


@pytest.mark.parametrize("novelty", [False, True])
def test_only_a_novelty_streams_value_outlasts_a_termination(novelty):
    own = {"signal": Fixed, "args": {"novelty": novelty}, "gamma": 0.5}
    settings = {"lam": 1, "normalize_rewards": False, "unroll": 64, "rewards": {"own": own}}
    worker, learner = parts("ppo", partial(Counter, 1), **settings)
    rows = tensors(worker.collect(learner.weights())[0])
    (samples,) = learner.update.with_targets(rows, adapt=False).values()
    assert samples.target[0, 0, 0].tolist() == pytest.approx([1, 2 if novelty else 1])


@pytest.mark.parametrize("name", ["curiosity", "rnd"])
def test_novelty_is_lower_where_the_agent_has_been(name):
    worker, learner = parts("ppo", partial(Counter, 5), rewards={name: {"lr": 0.01}})
    steps = steps_of(learner, rounds(worker, learner, 100))
    elsewhere = steps._replace(next_obs={k: x + 9 for k, x in steps.next_obs.items()})
    known, new = (signal_of(learner).reward(s)[steps.live].mean() for s in (steps, elsewhere))
    assert new > 5 * known


def test_the_gradient_penalty_covers_every_input(tmp_path):
    env = partial(Strict, "hybrid", None, "nested")
    worker, learner = parts("ppo", env, rewards__gail__demos=demonstrate(tmp_path, env))
    gail, steps = signal_of(learner), steps_of(learner, rounds(worker, learner, 1))
    inputs = [x.detach()[:1] for x in gail._inputs(steps.obs, steps.continuous, steps.discrete)]
    slopes = torch.autograd.functional.jacobian(lambda *x: gail._logit(x, False)[0], tuple(inputs))
    squares = torch.stack([slope.square().sum() for slope in slopes])
    assert len(squares) == 6 and (squares > 0).all()
    torch.testing.assert_close(gail._slope(inputs, inputs)[0], squares.sum())


def test_without_actions_gail_does_not_see_them(tmp_path):
    demos = demonstrate(tmp_path, Strict)
    for actions in (True, False):
        worker, learner = parts("ppo", Strict, rewards__gail={"demos": demos, "actions": actions})
        gail, steps = signal_of(learner), steps_of(learner, rounds(worker, learner, 1))
        other = steps._replace(discrete=(steps.discrete + 1) % 3)
        assert torch.equal(gail.reward(steps), gail.reward(other)) != actions


def test_vails_multiplier_rises_with_the_kl_and_never_goes_below_zero(tmp_path):
    settings = {"demos": demonstrate(tmp_path, Strict), "vail": True}
    worker, learner = parts("ppo", Strict, rewards__gail=settings)
    gail, steps = signal_of(learner), steps_of(learner, worker.collect(learner.weights())[0])
    gail.losses(steps)
    assert gail.multiplier == 0
    gail.tower.last.bias.data += 1
    gail.losses(steps)
    assert gail.multiplier > 0


class Corridor(gymnasium.Env):
    """Action 1 moves on, and 0 waits. It ends four moves on, or one back by action 2. Nothing is
    paid.
    """

    observation_space, action_space = NUMBER, spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return [0.0], {}

    def step(self, action):
        self.place, self.time = self.place + (0, 1, -1)[action], self.time + 1
        info = {"place": self.place}
        return [float(self.place)], 0.0, self.place in (-1, 4), self.time == 30, info


@pytest.mark.parametrize("actions", [[1, 1, 1, 1], [1, 1] + [0] * 28], ids=["leaves", "stays"])
@pytest.mark.parametrize(
    ("algo", "steps", "form"),
    [("ppo", 20_000, "positive"), ("ppo", 20_000, "logit"), ("dqn", 6000, "positive")],
)
def test_gail_pays_neither_for_staying_nor_for_ending(algo, steps, form, actions, tmp_path):
    places = np.cumsum([0, *actions])
    with rollick.DemoWriter(tmp_path / "demos", Corridor) as writer:
        writer.add_episode(places[:, None], actions, terminated=places[-1] == 4)
    settings = {"rewards.gail": {"demos": str(tmp_path / "demos"), "form": form}}
    rollick.train(algo, Corridor, steps=steps, workers=0, out=tmp_path, settings=settings)
    found = rollick.evaluate(tmp_path, 1, greedy=True, env=Corridor)
    assert found["lengths"] == [len(actions)] and found["info_place"] >= 0


@pytest.mark.parametrize(
    "seen", [spaces.Sequence(spaces.Box(-1, 1, (2,))), spaces.Box(0, 255, (12, 12, 1), np.uint8)]
)
def test_gail_takes_its_penalty_through_attention_and_convolutions(seen, tmp_path):
    env = partial(Strict, seen=seen)
    last = train(tmp_path / "run", "ppo", env, rewards__gail__demos=demonstrate(tmp_path, env))
    assert last.metrics["gail_penalty_loss"] > 0


def test_a_signal_in_the_users_file_counts_each_step_once_and_resumes(tmp_path):
    own = {"signal": VISITS, "args": {"planes": 4}, "minibatch": 8}
    train(tmp_path, "ppo", "CartPole-v1", rewards__visits=own)
    last = rollick.resume(tmp_path, steps=300).metrics
    (saved,) = rollick.store.checkpoints.latest(tmp_path).learner["streams"].values()
    assert saved["module"]["signal.visits"].sum() == last["steps"]


class Misshapen(rollick.RewardSignal):
    def reward(self, steps):
        return steps.live.unsqueeze(1)


@pytest.mark.parametrize(
    ("algo", "rewards", "message"),
    [
        ("ppo", {"curiousity": {"weight": 1}}, "The nearest is `rewards.curiosity`"),
        ("ppo", {"gail": {}}, "`rewards.gail.demos` is missing"),
        ("dqn", {"rnd": {"gamma": 0.9}}, "means nothing to dqn"),
        ("ppo", {"own": {"signal": Counter}}, "subclass of rollick.RewardSignal"),
        ("ppo", {"own": {"signal": Fixed, "args": {"pay": 1}}}, "do not fit Fixed"),
        ("ppo", {"own": {"signal": VISITS + "s"}}, "The nearest is 'VisitCounts'"),
        ("ppo", {"own": {"signal": Misshapen}}, r"tensor of shape \(24,\).*\(24, 1\)"),
    ],
)
def test_a_mistake_in_a_stream_is_named(algo, rewards, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rollick.train(algo, Counter, workers=0, out=tmp_path, settings=small(algo, rewards=rewards))


def test_a_signal_that_gives_nan_ends_the_run(tmp_path):
    with pytest.raises(rollick.RunError, match="`own` gave NaN"):
        train(tmp_path, "ppo", Counter, rewards__own={"signal": Fixed, "args": {"pays": np.nan}})


@pytest.mark.parametrize("algo", ["ppo", "impala", "mappo", "sac"])
def test_a_stream_of_weight_0_teaches_the_policy_nothing(algo):
    def learned(sign):
        def env():
            pendulum = gymnasium.make("Pendulum-v1")
            return gymnasium.wrappers.TransformReward(pendulum, lambda reward: sign * reward)

        worker, learner = parts(algo, env, **{"rewards.env.weight": 0, "rewards.rnd": {}})
        rounds(worker, learner, 4)
        assert learner.updates
        return learner.weights().vector

    np.testing.assert_array_equal(learned(1), learned(-1))
