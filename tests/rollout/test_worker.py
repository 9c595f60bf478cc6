from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

import rollick
from learner.inputs import flat, policy_inputs
from policies.config import Exploration
from rollick import RunError
from rollout.inference import ladder_places
from tests.envs import Counter, Crowd, Faulty, Recorded, Strict, Turns
from tests.helpers import assert_same, only, parts, rounds, tensors


@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
def test_the_final_observation_has_a_row_that_is_not_live(ending):
    worker, learner = parts("ppo", partial(Counter, 3, ending), unroll=6, minibatch=6)
    rollout, rollout_stats = worker.collect(learner.weights())
    batch = only(rollout)
    assert batch.obs["observation"][:, 0].ravel().tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert batch.first[:, 0, 0].tolist() == [1, 0, 0, 0, 1, 0, 0]
    assert batch.live[:, 0, 0].tolist() == [1, 1, 1, 0, 1, 1]
    assert batch.reward[:, 0, 0].tolist() == [1, 1, 1, 0, 1, 1]
    assert batch.terminated[:, 0, 0].tolist() == [0, 0, ending != "truncated", 0, 0, 0]
    assert rollout.steps == rollout_stats.steps == 3 * 5
    assert [(episode.length, episode.score) for episode in rollout_stats.episodes] == [(3, 3)] * 3
    following = only(worker.collect(learner.weights())[0])
    assert following.obs["observation"][:3, 0].ravel().tolist() == [2, 3, 0]


def test_all_three_mask_conventions_give_the_same_batch():
    batches = []
    for where in ("info", "observation", "method"):
        make = lambda where=where: gymnasium.Wrapper(Strict("branches", where))  # noqa: E731
        worker, learner = parts("ppo", make)
        batches.append(only(worker.collect(learner.weights())[0]))
    assert not batches[0].mask[0].all()
    final, terminated = batches[0].mask[1:-1][~batches[0].live[1:]], batches[0].terminated[:-1]
    assert batches[0].mask[1:-1][terminated].all() and not final.all()
    for other in batches[1:]:
        assert_same(other._replace(obs={}), batches[0]._replace(obs={}))


@pytest.mark.parametrize("memory", ["none", "gru", "lstm", "attention"])
@pytest.mark.parametrize(
    "env", [partial(Strict, "hybrid", "info", "nested"), partial(Crowd, "hybrid", "info"), Turns]
)
def test_the_learner_reproduces_the_actors_log_probabilities(env, memory):
    worker, learner = parts("ppo", env, model__memory=memory, lr=0.02)
    rounds(worker, learner, 2)
    weights = learner.weights()
    worker.collect(weights)  # a turn that is carried over was then chosen with these too
    for _ in range(3):
        for group, batch in tensors(worker.collect(weights)[0]).groups.items():
            policy = learner.model.policies[group]
            output = policy.forward(flat(policy_inputs(batch)))
            actions = (
                torch.cat([a, a[:1]]).flatten(0, 2) for a in (batch.continuous, batch.discrete)
            )
            again = policy.log_prob(output, *actions)[0].view(*batch.first.shape, -1)[:-1]
            assert batch.live.any()
            torch.testing.assert_close(
                again[batch.live], batch.log_prob[batch.live], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "observation holds NaN or infinity"),
        ("inf", "observation holds NaN or infinity"),
        ("shape", r"observation has shape \(2,\), but its space says \(1,\)"),
        ("reward", "the reward is NaN or infinite"),
        ("no-legal", "the action mask allows nothing in branch 0"),
        ("lost-mask", "the action mask is missing"),
        ("late-mask", r"from step\(\) but not from reset\(\)"),
        ("raise", r'(?s)envs.py", line \d+, in step.*KeyError: .the simulator broke'),
    ],
)
def test_a_fault_stops_the_worker_at_that_step(fault, message):
    worker, learner = parts("ppo", Faulty, env_args__fault=fault)
    with pytest.raises(RunError, match=message) as caught:
        worker.collect(learner.weights())
    assert "tests.envs:Faulty" in str(caught.value) or fault == "late-mask"


def test_no_two_environments_share_a_seed_and_all_are_closed(tmp_path):
    from rollick.algorithms import resolve
    from rollick.training.plan import make_plan

    for seed in (0, 1):
        given = {
            "algo": "ppo",
            "seed": seed,
            "envs_per_worker": 4,
            "env_args": {"folder": tmp_path},
        }
        plan = make_plan(resolve.check(given), Recorded)
        for index, start in (0, 0), (1, 0), (0, 500):
            plan.builder().worker(start, index).close()
    seeds = [path.name.split("-")[1] for path in tmp_path.glob("seed-*")]
    assert len(set(seeds) - {"0"}) == len(seeds) - 2 == 2 * 3 * 4  # the probes use 0
    assert len(list(tmp_path.glob("closed-*"))) == len(list(tmp_path.glob("opened-*")))


def test_epsilon_follows_the_global_step_or_the_ladder():
    falling = Exploration("epsilon", epsilon_start=1, epsilon_end=0.2, epsilon_steps=100)
    assert [falling.epsilons(s, np.arange(1))[0] for s in (0, 50, 500)] == pytest.approx(
        [1, 0.6, 0.2]
    )
    ladder = np.concatenate(
        [Exploration("ladder").epsilons(0, ladder_places(n, 2, 4)) for n in (0, 1)]
    )
    assert ladder == pytest.approx(0.4 ** np.arange(1, 9))
    assert Exploration("ladder").epsilons(0, ladder_places(0, 1, 1)) == [0.4]


def test_warm_up_actions_are_stored_on_the_policys_scale():
    worker, learner = parts("sac", partial(Strict, "box"), unroll=100)
    continuous = only(worker.collect(learner.weights())[0]).continuous
    assert -1 <= continuous.min() < -0.95 and 0.95 < continuous.max() <= 1


def test_atari_gets_its_usual_preprocessing():
    worker, learner = rollick.build(
        "ppo", "ale_py:ALE/Pong-v5", {"envs_per_worker": 1, "unroll": 4}
    )
    frames = only(rounds(worker, learner, 1)).obs["observation"]
    assert (frames.shape, frames.dtype) == ((5, 1, 1, 4, 84, 84), np.uint8)
    np.testing.assert_array_equal(frames[1, 0, 0, :3], frames[0, 0, 0, 1:])
    assert learner.config.reward_clip == 1
    assert rollick.make_env("ALE/Pong-v5").observation_space.shape == (4, 84, 84)
