"""NashPG's divergence and magnet, and a game whose equilibrium is known."""

import copy

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch.distributions import Categorical, Normal, kl_divergence

import rollick
from policies.model import to_arrays
from tests.envs import Strict
from tests.helpers import assert_same, parts, rounds, tensors, train


def test_the_penalty_is_the_kl_from_the_policy_to_the_magnet():
    settings = {"lr": 0.03, "magnet_weight": 0.5}
    worker, learner = parts("nashpg", lambda: Strict("hybrid", "info"), **settings)
    policy, update = learner.model.policies["group_0"], learner.update
    untrained = copy.deepcopy(policy)
    samples = update.whole_batch(tensors(rounds(worker, learner, 2)))["group_0"]
    ours, theirs = policy.forward(samples.inputs), untrained.forward(samples.inputs)
    wanted = kl_divergence(*(Normal(x.mean, x.log_std.exp()) for x in (ours, theirs))).sum(1)
    for pair in zip(
        *(x.scores.split(policy.spec.branches, 1) for x in (ours, theirs)), strict=True
    ):
        wanted = wanted + kl_divergence(*(Categorical(logits=logits) for logits in pair))
    wanted = samples.mean(wanted).item()
    with_magnet = update.loss("group_0", samples)[0].item()
    learner.configure({"magnet_weight": 0.0})
    assert wanted > 0.01
    assert with_magnet - update.loss("group_0", samples)[0].item() == pytest.approx(
        0.5 * wanted, rel=1e-3
    )


def test_the_magnet_is_a_copy_of_the_policy_after_every_so_many_batches():
    worker, learner = parts("nashpg", "CartPole-v1", magnet_every=3)
    for batch in range(8):
        if batch % 3 == 0:
            wanted = to_arrays(learner.model.policy)
        rounds(worker, learner, 1)
        assert_same(to_arrays(learner.update.magnet), wanted)
        if batch == 4:
            state, (_, learner) = learner.state(), parts("nashpg", "CartPole-v1", magnet_every=3)
            learner.restore(state)


class Pennies(ParallelEnv):
    """`even` wins 3 on two heads and 1 on two tails, and else loses 2 or nothing. In equilibrium it
    shows heads a sixth of the time, and `odd` half of the time.
    """

    possible_agents = ("even", "odd")

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents, won = [], [[3.0, -2.0], [0.0, 1.0]][actions["even"]][actions["odd"]]
        return {}, {"even": won, "odd": -won}, True, False, {}


@pytest.mark.cluster
def test_it_finds_a_mixed_equilibrium_and_is_played_by_sampling(tmp_path):
    """Without the magnet, both players end up always showing the same side."""
    sizes = {"envs_per_worker": 32, "unroll": 16, "minibatch": 512, "lr": 5e-3, "magnet_every": 20}
    train(tmp_path, "nashpg", Pennies, 40_000, **sizes)
    agent = rollick.load(tmp_path)
    logits = np.array(list(agent.logits({"even": 0, "odd": 0}).values()))
    heads = np.exp(logits[:, 0]) / np.exp(logits).sum(1)
    assert heads == pytest.approx([1 / 6, 1 / 2], abs=0.15) and not agent.greedy


def test_a_run_is_sampled_from_its_first_checkpoint_whatever_the_game(tmp_path):
    train(tmp_path, "nashpg", "CartPole-v1", 1)
    assert not rollick.load(tmp_path).greedy


def test_an_untrained_policy_is_as_exploitable_as_uniform_play(tmp_path):
    pytest.importorskip("pyspiel")
    from benchmarks.exploitability import Game, exploitability

    last = train(tmp_path, "nashpg", Game, 300, lr=1e-9).metrics
    assert last["return_mean"] == 0 and 2 <= last["length_mean"] <= 3
    assert exploitability(rollick.load(tmp_path), "kuhn_poker") == pytest.approx(11 / 24, abs=0.01)
