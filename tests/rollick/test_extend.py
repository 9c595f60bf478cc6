"""A user's algorithm or loss gets all that a built-in one does."""

import ast
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import rollick
from rollick import UsageError, extend
from tests.envs import Crowd, Relay, Strict
from tests.helpers import DDPG, DISTINCT, HABIT, assert_same, cli, parts, rounds, small, train

EXAMPLE = Path(DDPG.rpartition(":")[0])
PENDULUM = "Pendulum-v1"


class SwitchPolicy(extend.Policy):
    """Each continuous entry is -1 or 1, by a coin with a learned logit."""

    has_log_prob = True

    def split(self, raw):
        scores, logit = raw.split([self.choices, self.continuous], dim=1)
        return scores, logit, torch.zeros_like(logit)

    def greedy(self, output):
        return torch.where(output.mean > 0, 1.0, -1.0), self.branches.argmax(output.scores)

    def sample(self, output):
        gumbel = -torch.empty_like(output.scores).exponential_().log()
        return 2 * output.mean.sigmoid().bernoulli() - 1, self.branches.argmax(
            output.scores + gumbel
        )

    def continuous_log_prob(self, output, action):
        coin = torch.distributions.Bernoulli(logits=output.mean, validate_args=False)
        return coin.log_prob((action > 0).float()), coin.entropy()


class PolicyGradient(extend.OnPolicyUpdate):
    def loss(self, group, samples):
        policy = self.model.policies[group]
        output = self.model.for_critic(group, samples.inputs)
        log_prob, _ = policy.log_prob(output, samples.continuous, samples.discrete)
        error, stats = self.value_loss(group, output.features, samples)
        stats["surprise"] = -log_prob.sum(1)
        return samples.mean(error - log_prob.sum(1) * samples.advantage), stats


PLAIN = extend.Algorithm(
    settings=extend.OnPolicySettings, update=PolicyGradient, data="rollouts", critic="value"
)
SWITCHES = replace(PLAIN, head=SwitchPolicy)


def changed(folder, old, new):
    text = EXAMPLE.read_text()
    assert text.count(old) == 1
    (file := folder / f"mine_{folder.name[-6:]}.py").write_text(text.replace(old, new))
    return file


def test_the_example_is_short_and_imports_only_public_names():
    tree = ast.parse(text := EXAMPLE.read_text())
    assert len(text.splitlines()) <= 120
    imports = {ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)}
    assert imports == {"import torch", "from pydantic import Field", "from rollick import extend"}


@pytest.mark.cluster
def test_a_copy_trains_on_ray_and_the_run_outlives_the_file(tmp_path):
    shutil.copy(EXAMPLE, file := tmp_path / "mine.py")
    given = small("sac", model__memory="gru", model__clock=True, tau=0.05)
    sets = [word for key, value in given.items() for word in ("--set", f"{key}={value}")]
    run = tmp_path / "run"
    start = "train", "mine.py:DDPG", PENDULUM, "--steps", 300, "--workers", 2, "--out", run, *sets
    assert (done := cli(*start, cwd=tmp_path)).returncode == 0, done.stderr
    assert (done := cli("resume", run, "--steps", 600, "--workers", 0)).returncode == 0, done.stderr
    file.unlink()
    assert (done := cli("export", run, "--out", tmp_path / "policy.onnx")).returncode == 0, done

    agent, (obs, _) = rollick.load(run), gymnasium.make(PENDULUM).reset(seed=0)
    assert np.isfinite(agent.value(obs, step=0))
    assert rollick.evaluate(run, episodes=1)["return_mean"] < 0
    assert onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_outputs()


def test_its_settings_are_validated_and_its_refusals_hold():
    for settings, said in [({"tau": 2}, "tau"), ({"action_nois": 1}, "action_noise")]:
        with pytest.raises(UsageError, match=said):
            rollick.build(DDPG, PENDULUM, settings)
    with pytest.raises(UsageError, match="discrete"):
        rollick.build(DDPG, "CartPole-v1")


def test_it_learns_the_same_from_rewards_of_any_scale():
    def scaled(factor):
        return gymnasium.wrappers.TransformReward(gymnasium.make(PENDULUM), lambda r: r * factor)

    weights = []
    for factor in (1, 2**20):
        worker, learner = parts(DDPG, partial(scaled, factor), prioritized=True)
        rounds(worker, learner, 4)
        weights.append(learner.weights().vector[:-1])  # the last entry is the unit
    assert learner.updates > 5
    np.testing.assert_allclose(*weights, atol=1e-5)


def test_a_restored_learner_has_each_group_s_moments_and_takes_the_same_update():
    (worker, learner), (_, restored) = (parts(DDPG, PENDULUM, save_replay=True) for _ in range(2))
    rollout = rounds(worker, learner, 4)._replace(source=(9,))
    restored.restore(learner.state())
    for one in (learner, restored):
        one.update.replay.rng = np.random.default_rng(1)
        one.learn(rollout)
    assert learner.state()["optimizer"]["groups"]["actor"]["step"] == learner.updates > 0
    assert_same(restored.state()["model"], learner.state()["model"])


@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_an_on_policy_one_with_its_own_head_heeds_masks_and_has_metrics(memory, tmp_path):
    env = partial(Crowd, "hybrid", "info")
    settings = small("ppo", model__memory=memory)
    given = settings | {"losses": [HABIT]}
    run = rollick.train(SWITCHES, env, steps=200, workers=0, out=tmp_path, settings=given)
    assert run.metrics["habit_loss"] > 0
    assert run.metrics["surprise"] > 0 and "group_1/surprise" in run.metrics
    worker, learner = rollick.build(SWITCHES, env, settings)
    for batch in rounds(worker, learner, 1).rows.groups.values():
        assert set(batch.continuous[batch.live].flat) == {-1, 1}
    assert rollick.evaluate(tmp_path, episodes=2, env=env)["episodes"] == 2


MISTAKES = [
    ("q - samples.target", "q - samples.targets", r"line \d+, in loss: AttributeError"),
    ("samples.mean(saturation - value), {}", "samples.mean(value)", "the loss and a dict"),
    ("samples.mean(saturation - value)", "value", "a tensor of one number"),
    (").squeeze(1)", ")", r"line \d+|ValueError|RuntimeError"),
    ('groups=["actor"]', 'groups=["actors"]', "the parameter groups are"),
    ("def next_value", "def next_values", "needs next_value"),
    ("size + spec.continuous", "size + spec.continous", r"line \d+, in __init__"),
    ('data="replay"', 'data="rollouts"', "must subclass OnPolicySettings"),
    ('head="deterministic"', 'head="determined"', "needs `head`"),
    ("DDPG = ", "TD3 = ", "It has TD3"),
    ("import torch", "import torhc", "torhc"),
    ('"gaussian"', '"gauss"', "An Exploration is one of"),
    ('"unroll": 8', '"unrol": 8', "unrol"),
]


@pytest.mark.parametrize(("old", "new", "said"), MISTAKES)
def test_a_mistake_names_the_user_s_file(old, new, said, tmp_path):
    file = changed(tmp_path, old, new)
    with pytest.raises(UsageError, match=said) as caught:
        train(tmp_path / "run", f"{file}:DDPG", PENDULUM)
    assert file.name in str(caught.value)


def test_the_example_loss_makes_a_policy_ignore_its_observation():
    spreads = []
    for losses in ([], [{HABIT: {"weight": 30}}]):
        worker, learner = parts("ppo", "CartPole-v1", losses=losses, lr=0.01, unroll=64, epochs=2)
        batch = rounds(worker, learner, 6).rows.groups["group_0"]
        spreads.append(batch.log_prob[batch.live & (batch.discrete[..., 0] == 0)].std())
    assert spreads[1] < spreads[0] / 4


@pytest.mark.parametrize("algo", [*DISTINCT, DDPG])
def test_an_added_loss_s_weights_are_trained_and_saved(algo):
    env = partial(Strict, "box") if algo == DDPG else partial(Crowd, "branches", "info")
    (worker, learner), (_, restored) = (parts(algo, env, losses=[HABIT]) for _ in range(2))
    rounds(worker, learner, 4)
    restored.restore(learner.state())
    assert_same(restored.state()["losses"], learner.state()["losses"])
    for weights in learner.state()["losses"].values():
        assert np.abs(weights["mean" if algo == DDPG else "logits"]).max() > 0


class Flat(extend.Loss):
    def forward(self, output, samples):
        return output.scores


def test_a_loss_of_the_wrong_shape_names_its_file(tmp_path):
    with pytest.raises(UsageError, match=r"test_extend\.py.*one loss for each sample"):
        train(tmp_path, "ppo", "CartPole-v1", losses=[Flat])


class Normed(nn.Sequential):
    training_mode = True

    def __init__(self, inputs):
        super().__init__(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))


@pytest.mark.parametrize(("algo", "allowed"), [("dqn", True), ("ppo", False)])
def test_training_mode_holds_in_the_loss_where_the_algorithm_allows_it(algo, allowed, caplog):
    worker, learner = parts(algo, "CartPole-v1", model__network=Normed)
    rounds(worker, learner, 4)
    worker.collect(learner.weights())
    learned, acting = (
        next(m for m in policy.modules() if isinstance(m, nn.BatchNorm1d))
        for policy in (learner.model.policies["group_0"], worker.policies["group_0"])
    )
    assert bool(learned.running_mean.any()) == allowed != ("asks for training mode" in caplog.text)
    assert torch.equal(acting.running_mean, learned.running_mean)
    assert not learned.training and not acting.training


class Summed(nn.Module):
    """Each part through a layer of its own."""

    def __init__(self, shapes):
        super().__init__()
        self.names = list(shapes)
        self.layers = nn.ModuleList(nn.Linear(np.prod(shape), 5) for shape in shapes.values())

    def forward(self, parts):
        pairs = zip(self.names, self.layers, strict=True)
        return sum(layer(parts[name].flatten(1)) for name, layer in pairs)


@pytest.mark.parametrize("env", [Relay, partial(Crowd, seen="nested")], ids=["state", "views"])
@pytest.mark.parametrize(("algo", "reader"), [("mappo", "team"), ("qmix", "mixer")])
def test_an_own_encoder_serves_the_team_s_critic(algo, reader, env):
    worker, learner = parts(algo, env, model__encoder=Summed)
    gradients = learner.compute_gradients(rounds(worker, learner, 3))
    own = [g for name, g in gradients.items() if name.startswith(reader) and ".layers." in name]
    assert own and all(np.abs(gradient).max() > 0 for gradient in own)
