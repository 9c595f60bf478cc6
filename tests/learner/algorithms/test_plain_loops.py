"""Each of these algorithms' targets and losses, beside a loop over single samples."""

import ast
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from learner.inputs import flat, policy_inputs
from policies.networks.bins import Bins
from policies.networks.layers import Norm
from rollick import extend
from rollout.batch import map_arrays
from tests.envs import Strict
from tests.helpers import ROOT, demonstrate, parts, rounds, tensors

BOX, MASKED = partial(Strict, "box"), partial(Strict, "discrete", "info")
GROUP, GAMMA = "group_0", 0.9


def prepared(algo, env, **settings):
    """A learner that has taken some steps, its next rows, and those as a minibatch."""
    if algo != "pqn":
        settings["n_step"] = 1
    worker, learner = parts(algo, env, gamma=GAMMA, lr=0.01, backend="torch", **settings)
    rounds(worker, learner, 4)
    return learner.update, tensors(worker.collect(learner.weights())[0])


def steps_of(update, rows):
    """Each live step: its place, its inputs and the next ones, its action, reward and discount."""
    batch, unit = rows.groups[GROUP], update.model.q_scale(GROUP).unit
    inputs = policy_inputs(batch)
    for t, b, _ in batch.live.nonzero().tolist():
        now, after = (map_arrays(lambda x, at=at, b=b: x[at, b], inputs) for at in (t, t + 1))
        action = batch.continuous[t, b], batch.discrete[t, b]
        discount = 0.0 if batch.terminated[t, b] else GAMMA
        yield t * batch.live.shape[1] + b, now, after, action, batch.reward[t, b] / unit, discount


def loss_of(update, rows, loss=None):
    return (loss or update.loss)(GROUP, update._as_one(rows, len(rows.live))[GROUP])[0]


def projected(values, probabilities, support):
    target, width = torch.zeros(len(support)), support[1] - support[0]
    for value, probability in zip(values.clamp(-5, 5), probabilities, strict=True):
        target += probability * (1 - (support - value).abs() / width).clamp(min=0)
    return target


@pytest.fixture(autouse=True)
def fixed_noise(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 3.0))


def test_a_projection_keeps_the_mass_and_the_mean():
    bins, generator = Bins(11), torch.Generator().manual_seed(0)
    values = torch.rand(50, 7, generator=generator) * 14 - 7
    values[0] = torch.tensor([-5, 5, 0, 1, -1, 4, 2])
    probabilities = torch.rand(50, 7, generator=generator).softmax(1)
    found = bins.project(values, probabilities)
    wanted = [projected(*row, bins.support) for row in zip(values, probabilities, strict=True)]
    assert_close(found, torch.stack(wanted))
    assert_close(found @ bins.support, (values.clamp(-5, 5) * probabilities).sum(1))


def test_batch_norm_counts_live_rows_only():
    x, live = torch.randn(9, 4) * 3 + 5, torch.arange(9) % 3 > 0
    some, only = Norm(4, by_batch=True), Norm(4, by_batch=True)
    found = some.forward(x.where(live[:, None], torch.nan), live=live)[live]
    assert_close(found, only.forward(x[live], live=live[live]))
    assert_close(found, (x[live] - x[live].mean(0)) / (x[live].var(0, False) + 1e-5).sqrt())
    assert_close(some.state_dict(), only.state_dict())
    assert_close(some.mean, 0.01 * x[live].mean(0))


def test_td3():
    update, rows = prepared("td3", BOX)
    critic, target = update.model.critics[GROUP], update.target.critics[GROUP]
    errors, values = [], []
    for _, now, after, (action, _), reward, discount in steps_of(update, rows):
        output = update.target.policies[GROUP](after)
        smoothed = (output.mean.tanh() + 0.5).clamp(-1, 1)  # 3 x 0.2, clipped
        wanted = reward + discount * target(output.features, smoothed).min()
        output = update.model.policies[GROUP](now)
        errors.append(0.5 * (critic(output.features, action).flatten() - wanted).square().sum())
        values.append(critic(output.features, output.mean.tanh())[0].sum())
    assert_close(loss_of(update, rows), torch.stack(errors).mean())
    assert_close(loss_of(update, rows, update.actor_loss), -torch.stack(values).mean())


@pytest.mark.parametrize(("algo", "every"), [("td3", 2), ("xqc", 3)])
def test_the_actor_steps_less_often(algo, every):
    worker, learner = parts(algo, BOX)
    rounds(worker, learner, 5)
    steps = {name: adam.state["step"] for name, adam in learner.optimizer.groups.items()}
    assert steps == {"main": learner.updates, "actor": math.ceil(learner.updates / every)}


def test_xqc():
    update, rows = prepared("xqc", BOX, entropy_weight=0.3)
    policy, critic = update.model.policies[GROUP], update.model.critics[GROUP]
    support, temperature = critic.bins.support, update.log_temperature[GROUP].exp()
    for weight in (critic.first.layers[0].weight, critic.second.last.weight):
        assert_close(weight.norm(dim=1), torch.ones(len(weight)))

    def drawn(output):
        normal = torch.distributions.Normal(output.mean.double(), output.log_std.exp().double())
        raw = normal.mean + 3 * normal.stddev
        return raw.tanh().float(), (normal.log_prob(raw) + 2 * raw.cosh().log()).sum().float()

    steps, pairs, after_pairs, log_probs, gains = list(steps_of(update, rows)), [], [], [], []
    for _, now, after, (action, _), _, _ in steps:
        pairs.append(((output := policy(now)).features, action))
        own, log_prob = drawn(output)
        q = min(logits[0].softmax(0) @ support for logits in critic(output.features, own))
        tuning = temperature.log() * (-log_prob + policy.continuous / 2)
        gains.append(q - temperature * log_prob - tuning)
        action, log_prob = drawn(output := policy(after))
        after_pairs.append((output.features, action))
        log_probs.append(log_prob)
    assert_close(loss_of(update, rows, update.actor_loss), -torch.cat(gains).mean())

    joined = [torch.cat(column) for column in zip(*pairs, *after_pairs, strict=True)]
    live, losses = torch.ones(2 * len(steps), dtype=torch.bool), []
    online, slow = (one(*joined, live=live) for one in (critic, update.target.critics[GROUP]))
    usual = torch.stack(
        [one for one, step in zip(log_probs, steps, strict=True) if step[-1]]
    ).mean()
    for at, (*_, reward, discount) in enumerate(steps):
        lesser = min(slow[:, len(steps) + at].softmax(1), key=lambda p: p @ support)
        values = reward + discount * (support - temperature * (log_probs[at] - usual))
        losses.append(-(projected(values, lesser, support) * online[:, at].log_softmax(1)).sum())
    assert_close(loss_of(update, rows), torch.stack(losses).mean())


def test_rainbow(monkeypatch):
    update, rows = prepared("rainbow", MASKED)
    monkeypatch.setattr(torch, "randn", lambda size, **_: torch.full((size,), 4.0))
    policy, support = update.model.policies[GROUP], update.model.policies[GROUP].bins.support

    def distributions(policy, inputs, noise=0):
        x = policy.encoder(inputs.obs)
        for layer in (*policy.head.layers, policy.head.last):
            weight, bias = (
                layer.weight + 4 * noise * layer.weight_std,
                layer.bias + 2 * noise * layer.bias_std,
            )
            x = (raw := x @ weight.T + bias).relu()
        *advantages, value = raw.view(4, -1)
        return torch.stack([one - sum(advantages) / 3 + value for one in advantages]).softmax(1)

    losses = []
    for _, now, after, (_, action), reward, discount in steps_of(update, rows):
        q = distributions(policy, after) @ support
        best = max(after.mask[0].nonzero()[:, 0], key=lambda choice: q[choice])
        slow = distributions(update.target.policies[GROUP], after)[best]
        target = projected(reward + discount * support, slow, support)
        for noise in (0, 1):
            losses.append(-(target * distributions(policy, now, noise)[action[0]].log()).sum())
    assert_close(loss_of(update, rows), torch.stack(losses).mean())


def test_pqn():
    update, rows = prepared("pqn", MASKED, lam=0.6)
    policy, width, targets, errors = update.model.policies[GROUP], rows.live.shape[1], {}, []
    for at, now, after, (_, action), reward, discount in reversed(list(steps_of(update, rows))):
        best = policy(after).raw[after.mask].max()
        targets[at] = reward + discount * (0.4 * best + 0.6 * targets.get(at + width, best))
        errors.append((policy(now).raw[0, action[0]] - targets[at]).square())
    loss, _ = update.loss(GROUP, update.whole_batch(rows)[GROUP])
    assert_close(loss, torch.cat(errors).mean())


def test_implicit_q_learning(tmp_path):
    env = partial(Strict, "hybrid", "info")
    update, rows = prepared("offline_iql", env, data=demonstrate(tmp_path, env), prior_steps=None)
    policy, value, losses = update.model.policies[GROUP], update.values[GROUP], []

    def q_of(model, features, continuous, discrete):
        scores = model.critics[GROUP](features, continuous)[:, 0]
        return scores[:, discrete[0] + policy.branches.starts].sum(1)

    for _, now, after, action, reward, discount in steps_of(update, rows):
        output, wanted = policy(now), reward + discount * value(policy(after).features)[0]
        loss = 0.5 * (q_of(update.model, output.features, *action) - wanted).square().sum()
        logged = q_of(update.target, update.target.policies[GROUP](now).features, *action).min()
        advantage = logged - value(output.features).sum()
        loss += (0.7 if advantage > 0 else 0.3) * advantage**2
        weight = min(math.exp(3 * advantage.item()), 100)
        *amounts, chosen = policy.log_prob(output, *action)[0][0]
        beside_own_choice = policy.greedy(output)[1] == action[1]
        losses.append(loss - weight * (chosen + sum(amounts) * (1 if beside_own_choice else 0.01)))
    assert_close(loss_of(update, rows), torch.stack(losses).mean())


def test_cql(tmp_path):
    update, rows = prepared(
        "cql", MASKED, data=demonstrate(tmp_path, MASKED), conservative_weight=2, prior_steps=None
    )
    policy, losses = update.model.policies[GROUP], []
    for _, now, after, (_, action), reward, discount in steps_of(update, rows):
        best = policy(after).raw.where(after.mask, -torch.inf).argmax()
        wanted = reward + discount * update.target.policies[GROUP](after).raw[0, best]
        q = policy(now).raw
        gap = q[now.mask].logsumexp(0) - q[0, action[0]]
        losses.append(0.5 * (q[0, action[0]] - wanted).square() + 2 * gap)
    assert_close(loss_of(update, rows), torch.cat(losses).mean())


def test_rainbow_decays_its_weights_and_not_their_noise():
    _, learner = parts("rainbow", MASKED, weight_decay=0.5)
    layer = learner.model.policies[GROUP].head.last
    weight, noise = layer.weight.detach().clone(), layer.weight_std.detach().clone()
    zeros = {name: torch.zeros_like(p) for name, p in learner.optimizer.parameters.items()}
    learner.optimizer.apply(zeros, lr=0.1)
    assert_close(layer.weight.detach(), 0.95 * weight)
    assert torch.equal(layer.weight_std, noise)


def test_noise_moves_only_sampled_actions():
    update, rows = prepared("rainbow", MASKED)
    policy = update.model.policies[GROUP]
    output = policy(flat(policy_inputs(rows.groups[GROUP])))
    drawn = torch.cat([policy.sample(output)[1] for _ in range(20)], dim=1)
    assert output.legal.gather(1, drawn).all() and np.ptp(drawn.numpy(), axis=1).any()
    assert torch.equal(policy.heads(output.features, output.legal).scores, output.scores)


@pytest.mark.parametrize("name", ["td3", "xqc", "pqn", "rainbow", "offline_iql", "cql"])
def test_a_user_could_have_written_it(name):
    tree = ast.parse((ROOT / f"learner/algorithms/{name}.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith(("learner", "policies", "roll"))]
    assert {alias.name for node in ours for alias in node.names} <= set(extend.__all__)
