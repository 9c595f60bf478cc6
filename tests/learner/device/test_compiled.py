"""The compiled gradients against autograd on each update's own `loss`."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from learner.algorithms.base import TEAM
from learner.device.compiled import sums_of
from policies.backends import compiled
from policies.errors import UsageError
from rollout.batch import map_arrays
from tests.envs import Crowd, Strict
from tests.helpers import DDPG, ENVS, HABIT, assert_near, assert_same, parts, rounds, tensors, train

BOX, BRANCHES = spaces.Box(-1, 1, (3,)), spaces.MultiDiscrete([3, 1, 18])
DISCRETE = [spaces.Discrete(2), spaces.Discrete(17), BRANCHES]
ACTIONS = [*DISCRETE, spaces.Box(-1, 1, (1,)), BOX, spaces.Tuple((BOX, BRANCHES))]
SEEN = [None, None, spaces.Discrete(90), spaces.Box(0, 255, (12, 11, 3), np.uint8)]
ON_POLICY = {"clip_each_part": [False, True], "value_clip": [None, 0.3], "clip": [None, 0.2, 0.2]}
ON_POLICY |= {"model.clock": [False, True], "entropy_weight": [0, 0.3]}
CHOICES = {
    "ppo": ON_POLICY | {"rewards": [{}, {"rnd": {}}, {"rnd": {}, "env": {"weight": 0}}]},
    "mappo": ON_POLICY,
    "dqn": {"dueling": [False, True], "huber": [False, True]},
    "sac": {"model.clock": [False, True], "entropy_weight": [0.1, 1.0]},
}


def random_case(algo, seed):
    """A compiled learner and a plain one with the same weights, and a minibatch for them."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    actions = DISCRETE if algo == "dqn" else ACTIONS
    action = actions[seed % len(actions)]
    mask = None if isinstance(action, spaces.Box) else pick([None, "info", "info"])
    kind, seen = Crowd if algo == "mappo" else pick([Strict, Strict, Crowd]), pick(SEEN)
    settings = {key: pick(options) for key, options in CHOICES[algo].items()}
    settings |= {"model.memory": pick(["none", "none", "gru"]), "unroll": int(rng.integers(9, 30))}
    settings |= {"model.hidden": rng.integers(1, 40, rng.integers(3)).tolist()}
    settings |= {"model.activation": pick(["tanh", "relu"])}
    (worker, fast), (_, plain) = (
        parts(algo, lambda: kind(action, mask, seen), backend=backend, **settings)
        for backend in ("compiled", "torch")
    )
    rollout, _ = worker.collect(fast.weights())
    minibatch = plain.update.whole_batch(tensors(rollout))
    for one, other in zip(fast.model.parameters(), plain.model.parameters(), strict=True):
        one.data += torch.randn_like(one) * 0.3 / max(one[0].numel(), 1) ** 0.5  # past the clips
        other.data.copy_(one.data)
    for key, samples in minibatch.items():
        if samples.weight is not None:
            minibatch[key] = samples._replace(weight=samples.weight * torch.rand(len(samples.live)))
    fast.update.progress = plain.update.progress = rng.random()
    return fast, plain, minibatch


def by_kernels(learner, minibatch):
    steps = learner.step.compiled
    torch.manual_seed(0)
    loss, terms = steps.gradient(minibatch)
    views = learner.optimizer.groups["main"].views(steps.flat.clone())
    return torch.tensor(loss), views, {key: sums_of([own]) for key, own in terms.items()}


def by_autograd(learner, minibatch):
    torch.manual_seed(0)
    loss, stats = learner.step.total_loss(learner.update.loss, minibatch, 0.0)
    return loss.detach(), list(learner.optimizer.gradients(loss).values()), stats.own


def assert_agree(fast, plain, minibatch):
    (loss, gradients, stats), wanted = by_kernels(fast, minibatch), by_autograd(plain, minibatch)
    torch.testing.assert_close(loss, wanted[0], rtol=1e-5, atol=1e-5)
    assert_near(gradients, wanted[1], floor=1e-6)
    assert stats.keys() == wanted[2].keys()
    for group, (sums, by_row) in stats.items():
        live = minibatch[group].live
        expected = {
            k: x.detach().float().expand_as(live)[live] for k, x in wanted[2][group].items()
        }
        assert sums.keys() == expected.keys()
        for name, values in expected.items():
            assert abs(sums[name] - values.sum()) <= 2e-5 * values.abs().sum() + 1e-5
            if name in by_row:
                assert_near([torch.from_numpy(by_row[name])[live]], [values], floor=1e-6)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("algo", CHOICES)
def test_the_loss_its_gradient_and_the_statistics(algo, seed):
    fast, plain, minibatch = random_case(algo, seed)
    assert not all(samples.live.all() for samples in minibatch.values())
    try:
        for name in ("portable", "avx2", "avx512"):
            if compiled.kernels.use(name):
                assert_agree(fast, plain, minibatch)
    finally:
        compiled.kernels.use()


@pytest.mark.parametrize("seed", [0, 5])
@pytest.mark.parametrize("algo", CHOICES)
def test_rows_that_are_not_live_count_for_nothing(algo, seed):
    fast, plain, minibatch = random_case(algo, seed)
    before = by_kernels(fast, minibatch)
    for samples in minibatch.values():
        for name in ("target", "advantage", "value"):
            if (tensor := getattr(samples, name, None)) is not None:
                tensor[~samples.live] = 1e6
    after = by_kernels(fast, minibatch)
    assert before[0] == after[0] and all(map(torch.equal, before[1], after[1]))
    for samples in minibatch.values():
        samples.live.fill_(False)
    assert not any(gradient.any() for gradient in by_kernels(fast, minibatch)[1])
    assert_agree(fast, plain, minibatch)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("algo", CHOICES)
def test_a_number_that_is_not_finite_skips_the_step_in_both(algo, value):
    for name in ("target", "advantage") if "ppo" in algo else ("target",):
        fast, plain, minibatch = random_case(algo, 2)
        samples = minibatch[TEAM if (algo, name) == ("mappo", "target") else "group_0"]
        getattr(samples, name)[samples.live.nonzero()[0]] = value
        for learner in (fast, plain):
            before = learner.weights().vector
            learner.step.schedule(0.0, 0.01, 0.0)
            learner.update.learn_each(map_arrays(lambda tensor: tensor.unsqueeze(0), minibatch))
            assert learner.optimizer.counts() == [0, 1]
            assert_same(learner.weights().vector, before)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_a_minibatch_of_several_blocks_is_right_and_the_same_on_any_number_of_threads(algo):
    action = BRANCHES if algo == "dqn" else spaces.Tuple((BOX, BRANCHES))
    settings = {"model.hidden": [150, 150], "unroll": 200, "replay_size": 2000}
    if algo == "ppo":
        del settings["replay_size"]
    (worker, fast), (_, plain) = (
        parts(algo, lambda: Strict(action, "info"), backend=backend, **settings)
        for backend in ("compiled", "torch")
    )
    minibatch = plain.update.whole_batch(tensors(worker.collect(fast.weights())[0]))
    assert_agree(fast, plain, minibatch)
    alone = by_kernels(fast, minibatch)
    try:
        for threads in (2, 5):  # which share the terms, and each pass
            torch.set_num_threads(threads)
            loss, gradients, _ = by_kernels(fast, minibatch)
            assert loss == alone[0] and all(map(torch.equal, gradients, alone[1]))
    finally:
        torch.set_num_threads(1)


def test_sacs_deviation_gets_no_gradient_past_its_bounds():
    fast, plain, minibatch = random_case("sac", 4)
    for learner in (fast, plain):
        for policy in learner.model.policies.values():
            policy.head.last.bias.data[3:] = torch.tensor([-9.0, 0.0, 4.0])
    assert_agree(fast, plain, minibatch)


@pytest.mark.parametrize(
    ("algo", "settings", "whole"),
    [
        ("ppo", {}, True),
        ("ppo", {"target_kl": 1e-4, "lr_schedule": "adaptive"}, True),
        ("ppo", {"losses": [HABIT]}, False),
        ("impala", {}, True),
        ("apex", {}, True),
        ("r2d2", {}, True),
        ("qmix", {}, False),
        ("sac", {}, True),
        (DDPG, {}, False),
    ],
)
def test_both_back_ends_learn_the_same_from_the_same_rollouts(algo, settings, whole):
    action = BOX if algo in ("sac", DDPG) else "discrete"
    (worker, fast), (_, plain) = (
        parts(algo, lambda: Crowd(action), backend=backend, **settings)
        for backend in ("compiled", "torch")
    )
    assert bool(fast.step.compiled) == whole and not plain.step.compiled
    for _ in range(4):
        rollout, _ = worker.collect(fast.weights())
        for learner in (fast, plain):
            learner._reported = np.inf
            learner.learn(rollout)
    assert fast.updates == plain.updates > 3
    assert fast.statistics() == pytest.approx(plain.statistics(), rel=2e-3, abs=1e-5)
    for one, other in zip(fast.model.parameters(), plain.model.parameters(), strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=5e-5)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_a_checkpoint_moves_between_back_ends(algo, tmp_path):
    (worker, fast), (_, plain) = (parts(algo, Strict, backend=b) for b in ("compiled", "torch"))
    rounds(worker, fast, 3)
    plain.restore(state := fast.state())
    assert_same(plain.state()["optimizer"], state["optimizer"])
    rounds(worker, plain, 3)
    fast.restore(plain.state())
    assert_same(fast.weights().vector, plain.weights().vector)
    rounds(worker, fast, 2)
    assert fast.optimizer.counts()[0] == fast.updates > plain.updates

    train(tmp_path, algo, f"{ENVS}:Strict", backend="compiled")
    resumed = rollick.resume(tmp_path, steps=200, settings={"backend": "torch"})
    assert resumed.metrics["steps"] >= 200


def test_a_build_of_other_sources_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(compiled.kernels, "SOURCES_CRC", 0)
    monkeypatch.setattr(compiled, "obstacle", compiled.obstacle.__wrapped__)
    _, learner = parts("ppo", Strict)
    assert not learner.step.compiled
    assert "The plain torch back end runs" in caplog.text and "other sources" in caplog.text
    with pytest.raises(UsageError, match="`backend` is compiled, but"):
        parts("ppo", Strict, backend="compiled")


def test_the_compiled_back_end_is_refused_on_a_gpu():
    with pytest.raises(UsageError, match="compiled is for the CPU"):
        parts("ppo", Strict, backend="compiled", device="cuda")
