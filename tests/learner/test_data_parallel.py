"""Several learners, each a process, against one learner that gets the same rollouts."""

import itertools
from functools import partial
from unittest import mock

import numpy as np
import pytest
import ray
import torch

import rollick
from learner.replay.buffer import Replay
from learner.sharing import Share
from rollick.algorithms import resolve
from rollick.code import shipping
from rollick.config.nested import merge
from rollick.runtime.cluster import connected
from rollick.runtime.host import Learner
from rollick.training.plan import make_plan
from tests import warm
from tests.costly import Throttle
from tests.envs import Crowd, Turns
from tests.helpers import DDPG, DISTINCT, HABIT, demonstrate, small

CROWD = partial(Crowd, "branches", "info", "nested")
UNROLL, BATCHES = 8, 3


class Exact(Learner):
    """A learner's actor that draws nothing at random: a minibatch is all of its replay."""

    def make(self, plan, rank, state=None):
        mock.patch.stopall()
        draw = Replay.draw
        mock.patch.object(Replay, "_uniform", lambda own, _: np.flatnonzero(own.drawable)).start()
        mock.patch.object(Replay, "draw", lambda own, _: draw(own, own.drawable.sum())).start()
        mock.patch("torch.randn_like", torch.zeros_like).start()
        mock.patch("torch.randn", torch.zeros).start()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        self._failure = None
        self.part = plan.builder().learner(plan.learner_inputs, state, rank)
        self.part.update.at_once = 1

    def run(self, function):
        return function(self.part)


@pytest.fixture(scope="module")
def actors():
    with warm.starts(), connected("local", 3):
        yield [ray.remote(Exact).remote() for _ in range(3)]


def plan_for(algo, env, learners, **settings):
    given = merge(small(algo, **settings), {"algo": algo, "workers": 1, "learners": learners})
    return make_plan(resolve.check(given), env)


def group_of(actors, plan, state=None):
    group = actors[: plan.settings.learners]
    ray.get([one.build.remote(shipping.bundle([]), ray.cloudpickle.dumps(int)) for one in group])
    ray.get([one.make.remote(plan, rank, state) for rank, one in enumerate(group)])
    if len(group) > 1:
        everyone(group, "join", ray.get(group[0].call.remote("listen")))
    return group


def everyone(group, method, *args):
    return ray.get([one.call.remote(method, *args) for one in group], timeout=120)


def play(plan, group, batches=BATCHES):
    worker, rollouts = plan.builder().worker(), []
    for _ in range(batches):
        rollouts.append(worker.collect(everyone(group, "weights")[0])[0])
        everyone(group, "learn", rollouts[-1])
    return rollouts


def arrays(state, path=""):
    if isinstance(state, list | tuple):
        state = dict(enumerate(state))
    if isinstance(state, dict):
        return {k: v for key, one in state.items() for k, v in arrays(one, f"{path}/{key}").items()}
    return {} if state is None else {path: np.asarray(state, dtype=float)}


def assert_equals_one_learner(actors, algo, env, learners=2, envs=4, **settings):
    """Adam's moments are compared too, as its steps hardly depend on the gradient's scale."""
    rows = envs * UNROLL
    settings |= {"envs_per_worker": envs, "minibatch": rows, "lr": 1e-3}
    if "warmup" in small(algo):
        settings |= {"warmup": 0, "updates_per_step": 1 / rows * 1.3, "replay_size": 1000}
    plan = plan_for(algo, env, 1, **settings)
    rollouts = play(plan, alone := group_of(actors, plan))
    (wanted,) = map(arrays, everyone(alone, "state"))
    group = group_of(actors, plan_for(algo, env, learners, **settings))
    for rollout in rollouts:
        everyone(group, "learn", rollout)
    first, *others = map(arrays, everyone(group, "state"))
    assert wanted["/updates"] >= 2 and first.keys() == wanted.keys()
    for name, value in wanted.items():
        tolerance = 1e-5 * np.abs(value).max(initial=0) if "optimizer" in name else 1e-5
        np.testing.assert_allclose(first[name], value, 1e-5, tolerance, err_msg=name)
        for other in others:
            np.testing.assert_array_equal(other[name], first[name], err_msg=name)


@pytest.mark.parametrize("algo", DISTINCT)
def test_two_learners_on_halves_equal_one_on_the_whole(actors, algo):
    """The agents come and go, so the halves have different numbers of live samples."""
    more = {"prioritized": False} if "warmup" in small(algo) else {}
    assert_equals_one_learner(actors, algo, CROWD, model__memory="gru", **more)


@pytest.mark.parametrize("backend", ["torch", "compiled"])
@pytest.mark.parametrize(
    ("algo", "env"), [("ppo", "CartPole-v1"), ("dqn", Turns), ("sac", "Pendulum-v1")]
)
def test_so_they_do_on_each_back_end(actors, algo, env, backend):
    assert_equals_one_learner(actors, algo, env, backend=backend)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", "CartPole-v1", {"learners": 3}),
        ("ppo", "CartPole-v1", {"learners": 3, "envs": 2}),
        ("dqn", "CartPole-v1", {"learners": 3}),
        ("ppo", "CartPole-v1", {"target_kl": 1e-5, "lr_schedule": "adaptive"}),
        ("ppo", CROWD, {"model__share": False, "losses": [HABIT]}),
        ("ppo", "CartPole-v1", {"rewards__rnd__weight": 1, "rewards__curiosity__weight": 1}),
        ("ppo", Throttle, {"constraints__cost": 0.1, "steps": 100}),
        ("sac", Throttle, {"constraints__cost": 0.1, "steps": 100, "tau": 1}),
        ("ppo", Turns, {"self_play": True}),
        (DDPG, "Pendulum-v1", {}),
    ],
)
def test_so_they_do_with_uneven_shares_and_every_addition(actors, algo, env, settings):
    assert_equals_one_learner(actors, algo, env, **settings)


def test_learners_draw_different_demonstrations_and_stay_equal(actors, tmp_path):
    demos = demonstrate(tmp_path, "CartPole-v1")
    gail = {"rewards__gail__demos": demos, "rewards__gail__vail": True}
    for algo, more in ("bc", {}), ("ppo", gail):
        plan = plan_for(algo, "CartPole-v1", 2, bc__demos=demos, **more)
        play(plan, group := group_of(actors, plan))
        one, other = map(arrays, everyone(group, "state"))
        assert one["/updates"] and all(np.array_equal(one[name], other[name]) for name in one)
        draws = ray.get([one.run.remote(lambda _: torch.rand(()).item()) for one in group])
        assert draws[0] != draws[1]


def test_a_learner_that_has_drifted_takes_the_first_ones_weights(actors):
    plan = plan_for("ppo", "CartPole-v1", 2)
    group = group_of(actors, plan)
    ray.get(group[1].run.remote(lambda own: own.optimizer.groups["main"].flat[3:4].add_(1e-3)))
    play(plan, group, 1)
    np.testing.assert_array_equal(*(weights.vector for weights in everyone(group, "weights")))


def test_a_loss_that_is_not_finite_on_one_learner_is_skipped_by_all(actors):
    def spoil(learner):
        loss = learner.update.loss
        learner.update.loss = lambda *args: (loss(*args)[0] + torch.inf, loss(*args)[1])

    plan = plan_for("ppo", "CartPole-v1", 2, backend="torch")
    group = group_of(actors, plan)
    ray.get(group[1].run.remote(spoil))
    play(plan, group, 1)
    for state in everyone(group, "state"):
        assert state["optimizer"]["skipped"] == state["updates"] > 0


def test_learners_that_take_different_steps_end_with_the_cause(actors):
    def fewer_epochs(learner):
        learner.update.settings = learner.update.settings.model_copy(update={"epochs": 1})

    plan = plan_for("ppo", "CartPole-v1", 2, epochs=2, backend="torch")
    group = group_of(actors, plan)
    ray.get(group[1].run.remote(fewer_epochs))
    with pytest.raises(rollick.RunError, match=r"out of step.*batch_mean"):
        play(plan, group, 1)


def windows(learner):
    """Every transition that can be drawn, with the steps that follow it."""
    replay = learner.update.replay
    (batch,) = replay.draw(1).rows.groups.values()
    (obs,) = batch.obs.values()
    return [
        (obs[:2, b].numpy().tobytes(), obs[-1, b].numpy().tobytes(), batch.live[:, b].tolist())
        for b in range(obs.shape[1])
    ]


@pytest.mark.parametrize(("before", "after", "envs"), [(2, 2, 4), (2, 1, 4), (1, 3, 4), (3, 2, 2)])
def test_each_keeps_its_own_part_of_the_replay_which_any_number_can_take_over(
    actors, before, after, envs
):
    settings = {"envs_per_worker": envs, "save_replay": True, "warmup": 10**6, "n_step": 3}
    settings["replay_size"] = 1000
    plan = plan_for("dqn", "CartPole-v1", before, **settings)
    play(plan, group := group_of(actors, plan), 5)
    had = ray.get([one.run.remote(windows) for one in group])
    state, parts = everyone(group, "state")[0], everyone(group, "replay")
    state["algorithm"]["replay"] = {"parts": parts} if before > 1 else parts[0]
    group = group_of(actors, plan_for("dqn", "CartPole-v1", after, **settings), state)
    has = ray.get([one.run.remote(windows) for one in group])
    whole = sorted(itertools.chain(*has))
    assert len(whole) == state["steps"] and all(has)
    assert whole == sorted(itertools.chain(*had[-envs:]))  # with more learners, the first is a copy


def test_shares_cover_every_column_once():
    for columns, learners in itertools.product(range(1, 20), range(1, 9)):
        shares = [Share(rank, learners) for rank in range(learners)]
        assert [column for one in shares for column in one.own(columns)] == list(range(columns))
        for one in shares:
            assert one.width(columns) - len(one.own(columns)) in (0, 1)
            assert 0 < len(one.kept(columns)) <= one.width(columns)
            assert one.kept(columns)[-1] < columns
