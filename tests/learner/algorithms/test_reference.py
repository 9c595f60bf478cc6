"""Whole updates against plain implementations of the papers, in float64.

The references take only the weights, the rollouts and the random draws from Rollick. They loop over
single time steps where Rollick works on whole tensors.
"""

import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions
from torch.nn import functional

from tests.helpers import only, parts, rounds

GAMMA, BRANCHES, CONTINUOUS = 0.9, (3, 2), 2
POLICY, CRITIC = "policy.group_0.", "critic.group_0."
BOX, CHOICES = spaces.Box(-1, 1, (CONTINUOUS,)), spaces.MultiDiscrete(BRANCHES)
ACTIONS = {"continuous": BOX, "discrete": CHOICES, "hybrid": spaces.Tuple((BOX, CHOICES))}
assert_agree = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5, check_dtype=False)


class Noise(gymnasium.Env):
    """Random observations, rewards and masks. Episodes terminate by chance, or are truncated."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, action):
        self.action_space, self.masked = ACTIONS[action], action != "continuous"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._look()

    def step(self, action):
        self.time += 1
        obs, info = self._look()
        reward = self.np_random.normal(2, 3) * (self.np_random.random() < 0.8)
        return obs, reward, bool(self.np_random.random() < 0.15), self.time == 4, info

    def _look(self):
        obs = self.np_random.normal([0, 3, -1], [1, 2, 0.5]).astype(np.float32)
        legal = [
            self.np_random.permutation(n) < self.np_random.integers(1, n + 1) for n in BRANCHES
        ]
        return obs, {"action_mask": np.concatenate(legal)} if self.masked else {}


class Steps:
    """Tensors `[T(+1), B, ...]`. The observation after the step at `t` is at `t + 1`."""

    def __init__(self, rollout):
        batch = only(rollout)
        names = "mask", "live", "continuous", "discrete", "log_prob", "reward", "terminated"
        arrays = {name: getattr(batch, name) for name in names}
        (arrays["obs"],) = batch.obs.values()
        for name, array in arrays.items():
            tensor = None if array is None else torch.tensor(array[:, :, 0])
            floats = tensor is not None and tensor.is_floating_point()
            setattr(self, name, tensor.double() if floats else tensor)
        self.steps = self.live.nonzero().tolist()
        truncated = self.live[:-1] & ~self.terminated[:-1] & ~self.live[1:]
        assert self.terminated[self.live].any() and truncated.any()

    def goes_on(self, t, b):
        return t < len(self.live) and bool(self.live[t, b])


def doubles(arrays):
    return {name: torch.tensor(array).double() for name, array in arrays.items()}


def trainable(learner):
    weights = doubles(learner.state()["model"])
    return {name: weights[name].requires_grad_() for name, _ in learner.model.named_parameters()}


def mlp(weights, name, x, activation):
    for layer in ("hidden.0", "hidden.1", "last"):
        x = functional.linear(x, *(weights[f"{name}.{layer}.{k}"] for k in ("weight", "bias")))
        x = x if layer == "last" else activation(x)
    return x


def standardize(obs, seen):
    if not seen:
        return obs
    seen = torch.cat(seen)
    return ((obs - seen.mean(0)) / seen.std(0, correction=0)).clamp(-10, 10)


def root_mean_square(rewards):
    rewards = torch.cat(rewards)
    return rewards[rewards != 0].square().mean().sqrt()


def categoricals(logits, mask):
    masked = logits.masked_fill(~mask, -torch.inf)
    return [distributions.Categorical(logits=part) for part in masked.split(BRANCHES, -1)]


class PlainPpo:
    """Schulman et al. 2017, with GAE (2016) and PopArt (van Hasselt et al. 2016).

    The ratio is taken against the policy at the update's start, and each sample is weighted for
    the policy that acted (Hilton et al. 2022).
    """

    def __init__(self, weights, settings):
        self.weights, self.settings = weights, settings
        self.optimizer = torch.optim.Adam(weights.values(), eps=1e-5)
        self.seen, self.rewards, self.returns = [], [], []
        self.mean, self.deviation, self.steps = 0.0, None, 0
        self.clipped_ratios = self.clipped_gradients = 0

    def evaluate(self, rollout):
        """Log-probabilities and entropies `[T, B]`, and the critic's output `[T + 1, B]`."""
        x = standardize(rollout.obs, self.seen)
        out = mlp(self.weights, POLICY + "head", x[:-1], torch.tanh)
        log_prob = entropy = 0
        if rollout.mask is not None:
            for k, branch in enumerate(categoricals(out[..., : sum(BRANCHES)], rollout.mask[:-1])):
                chosen = rollout.discrete[..., k].where(rollout.live, branch.mode)
                log_prob, entropy = log_prob + branch.log_prob(chosen), entropy + branch.entropy()
        if rollout.continuous.numel():
            std = self.weights[POLICY + "log_std"].exp()
            normal = distributions.Normal(out[..., -CONTINUOUS:], std)
            log_prob = log_prob + normal.log_prob(rollout.continuous).sum(-1)
            entropy = entropy + normal.entropy().sum(-1)
        return log_prob, entropy, mlp(self.weights, CRITIC + "tower", x, torch.tanh)[..., 0]

    def advantages(self, rollout, value):
        advantage = torch.zeros_like(rollout.reward)
        for start, b in rollout.steps:
            t = start
            while rollout.goes_on(t, b):
                after = 0 if rollout.terminated[t, b] else value[t + 1, b]
                delta = rollout.reward[t, b] + GAMMA * after - value[t, b]
                advantage[start, b] += (GAMMA * self.settings["lam"]) ** (t - start) * delta
                t += 1
        return advantage

    def rescale_critic(self, returns, unit):
        """Once the critic has been trained, its predictions are preserved."""
        self.returns.append(returns)
        pooled = torch.cat(self.returns)
        mean, deviation = pooled.mean(), (pooled.var(correction=0) + 1e-4 * unit**2).sqrt()
        if len(self.returns) > 1:
            weight, bias = (self.weights[f"{CRITIC}tower.last.{k}"] for k in ("weight", "bias"))
            weight *= self.deviation / deviation
            bias.copy_((self.deviation * bias + self.mean - mean) / deviation)
        self.mean, self.deviation = mean, deviation

    @torch.no_grad()
    def targets(self, rollout):
        live = rollout.live
        self.rewards.append(rollout.reward[live])
        unit = root_mean_square(self.rewards)
        self.deviation = self.deviation or unit
        log_prob, _, output = self.evaluate(rollout)
        value = self.mean + self.deviation * output
        advantage = self.advantages(rollout, value)
        returns = value[:-1] + advantage
        self.rescale_critic(returns[live], unit)
        advantage = (advantage - advantage[live].mean()) / advantage[live].std(correction=0)
        advantage *= (log_prob - rollout.log_prob.sum(-1)).exp().clamp(max=2)
        return log_prob, advantage, (returns - self.mean) / self.deviation

    def update(self, rollout, orders):
        settings, remaining = self.settings, 1 - self.steps / self.settings["steps"]
        self.optimizer.param_groups[0]["lr"] = settings["lr"] * remaining
        if settings["overlap"]:
            self.seen.append(rollout.obs[:-1][rollout.live])
        before, advantage, target = self.targets(rollout)
        count, size, clip = rollout.live.numel(), settings["minibatch"], settings["clip"]
        for _ in range(settings["epochs"]):
            order = orders.pop(0).repeat(2)  # the last minibatch wraps around
            for start in range(0, count, size):
                picks = [i for i in order[start : start + size] if rollout.live.flatten()[i]]
                log_prob, entropy, output = self.evaluate(rollout)
                ratio = (log_prob - before).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
                loss = settings["value_weight"] * (output[:-1] - target) ** 2 - gain
                loss = loss - settings["entropy_weight"] * remaining * entropy
                self.gradient_step(loss.flatten()[torch.stack(picks)].mean())
                self.clipped_ratios += int((gain < ratio * advantage)[rollout.live].sum())
        if not settings["overlap"]:
            self.seen.append(rollout.obs[:-1][rollout.live])
        self.steps += len(rollout.steps)

    def gradient_step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        limit = self.settings["max_grad_norm"]
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), limit)
        self.clipped_gradients += int(norm > limit)
        self.optimizer.step()


def draws_of(name, monkeypatch):
    """A list of what torch's random function of that name returns from now on."""
    draws, draw = [], getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda *a, **k: draws.append(draw(*a, **k)) or draws[-1])
    return draws


def learner_of(algo, action, **settings):
    shared = {"gamma": GAMMA, "unroll": 12, "model.hidden": [8, 8], "device": "cpu"}
    return parts(algo, partial(Noise, action), **shared | settings)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("action", ACTIONS)
def test_three_whole_ppo_updates(action, overlap, monkeypatch):
    settings = {"steps": 200, "lr": 5e-3, "epochs": 3, "minibatch": 10, "clip": 0.03, "lam": 0.8}
    settings |= {"value_weight": 0.7, "entropy_weight": 0.05, "max_grad_norm": 1.5}
    settings |= {"overlap": overlap, "lr_final": 0, "entropy_final": 0, "clip_final": 1}
    settings |= {"center_values": False, "clip_each_part": False, "model.activation": "tanh"}
    worker, learner = learner_of("ppo", action, **settings)
    plain, acting = PlainPpo(trainable(learner), settings), learner.weights()
    orders = draws_of("randperm", monkeypatch)
    for _ in range(3):
        rollout, _ = worker.collect(acting if overlap else learner.weights())
        acting = learner.weights()
        learner.learn(rollout)
        plain.update(Steps(rollout), orders)
        assert_agree(trainable(learner), plain.weights)
    assert plain.clipped_ratios and 0 < plain.clipped_gradients < learner.updates == 36


class PlainSac:
    """Haarnoja et al. 2018. Discrete actions follow Christodoulou 2019, and hybrid ones Delalleau
    et al. 2019. A joint choice's Q-value is the sum of its branches', and each is enumerated.
    """

    def __init__(self, weights, target, hybrid):
        self.weights, self.target, self.hybrid = weights, target, hybrid
        self.log_temperature = weights[CRITIC + "log_temperature"]

    def q(self, weights, x, continuous, choice):
        """The two critics' values."""
        x = torch.cat([x, continuous])
        both = torch.stack([mlp(weights, CRITIC + k, x, torch.relu) for k in ("first", "second")])
        if not self.hybrid:
            return both[:, 0]
        return sum(part[:, c] for part, c in zip(both.split(BRANCHES, 1), choice, strict=True))

    def soft_value(self, critics, x, mask, noise):
        """With the entropy of the continuous part and of each branch."""
        out = mlp(self.weights, POLICY + "head", x, torch.relu)
        mean, log_std = out[-2 * CONTINUOUS :].chunk(2)
        normal = distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        raw = mean + normal.stddev * noise
        log_slope = distributions.TanhTransform().log_abs_det_jacobian(raw, raw.tanh())
        branches = categoricals(out[: sum(BRANCHES)], mask) if self.hybrid else []
        entropy = [(log_slope - normal.log_prob(raw)).sum(), *(one.entropy() for one in branches)]
        expected = 0
        for choice in itertools.product(*(range(len(one.probs)) for one in branches)):
            chance = 1.0
            for branch, c in zip(branches, choice, strict=True):
                chance = branch.probs[c] * chance
            expected = expected + self.q(critics, x, raw.tanh(), choice) * chance
        entropy = torch.stack(entropy)
        return expected.min() + entropy @ self.log_temperature.detach().exp(), entropy

    def loss(self, rollout, x, unit, n_step, entropy_share, noises):
        onward_noise, noise = (draw.view_as(rollout.continuous).double() for draw in noises)
        frozen = {name: weight.detach() for name, weight in self.weights.items()}
        masks = rollout.mask if self.hybrid else torch.zeros_like(x)
        onward, bonuses, total = {}, 0, 0
        for t, b in rollout.steps:
            _, end = n_step_rewards(rollout, t, b, n_step)
            discount = 0 if rollout.terminated[end - 1, b] else GAMMA ** (end - t)
            found = self.soft_value(self.target, x[end, b], masks[end, b], onward_noise[t, b])
            onward[t, b] = discount, found[0]
            bonuses = bonuses + discount * found[1] @ self.log_temperature.exp()
        usual_bonus = bonuses / sum(discount for discount, _ in onward.values())
        for (t, b), (discount, value) in onward.items():
            target = n_step_rewards(rollout, t, b, n_step)[0] / unit
            target = target + discount * (value - usual_bonus).detach()
            q = self.q(self.weights, x[t, b], rollout.continuous[t, b], rollout.discrete[t, b])
            value, entropy = self.soft_value(frozen, x[t, b], masks[t, b], noise[t, b])
            legal = masks[t, b].split(BRANCHES) if self.hybrid else []
            wanted = [-CONTINUOUS, *(entropy_share * np.log(int(one.sum())) for one in legal)]
            total = total + 0.5 * ((q - target) ** 2).sum() - value
            total = total + self.log_temperature @ (entropy.detach() - torch.tensor(wanted))
        return total / len(rollout.steps)


def n_step_rewards(rollout, start, b, n):
    """The discounted rewards of up to `n` steps, and the time after them."""
    total, t = 0, start
    while t < start + n and rollout.goes_on(t, b):
        total, t = total + GAMMA ** (t - start) * rollout.reward[t, b], t + 1
    return total, t


def gradients_of(loss, weights):
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def trained(algo, action, **settings):
    """A learner whose target lags, a new rollout, and the observations that it has seen."""
    worker, learner = learner_of(algo, action, lr=0.01, model__activation="relu", **settings)
    seen = [only(rounds(worker, learner, 1)) for _ in range(3)]
    seen = [next(iter(batch.obs.values()))[:-1][batch.live] for batch in seen]
    rollout, _ = worker.collect(learner.weights())
    assert learner.updates > 5
    return learner, rollout, [torch.tensor(obs).double() for obs in seen]


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("action", ["continuous", "hybrid"])
def test_a_whole_sac_gradient(action, n_step, monkeypatch):
    learner, collected, seen = trained("sac", action, n_step=n_step, entropy_share=0.4)
    state, rollout = learner.state(), Steps(collected)
    plain = PlainSac(trainable(learner), doubles(state["algorithm"]["target"]), action == "hybrid")
    unit = state["model"][CRITIC + "reward_scale.unit"].item()
    assert 2 < unit < 5
    noises = draws_of("randn_like", monkeypatch)
    ours = doubles(learner.compute_gradients(collected))
    loss = plain.loss(rollout, standardize(rollout.obs, seen), unit, n_step, 0.4, noises)
    assert_agree(ours, gradients_of(loss, plain.weights))


@pytest.mark.parametrize("huber", [False, True])
def test_a_whole_double_dqn_gradient_with_either_loss(huber):
    """Van Hasselt et al. 2016. Huber's loss is half the square up to an error of 1, then linear."""
    learner, collected, seen = trained("dqn", "discrete", huber=huber, dueling=False, n_step=2)
    state, rollout, weights = learner.state(), Steps(collected), trainable(learner)
    x, unit = standardize(rollout.obs, seen), state["model"][POLICY + "reward_scale.unit"].item()
    online = mlp(weights, POLICY + "head", x, torch.relu)
    # The target network has the statistics of the time when it was copied.
    target = doubles(state["algorithm"]["target"])
    mean, variance = (
        target[f"{POLICY}encoder.parts.0.normalizer.{k}"] for k in ("mean", "variance")
    )
    lagging = mlp(target, POLICY + "head", (rollout.obs - mean) / variance.sqrt(), torch.relu)
    starts, errors = torch.tensor([0, BRANCHES[0]]), []
    for t, b in rollout.steps:
        value, end = n_step_rewards(rollout, t, b, 2)
        value = value / unit
        if not rollout.terminated[end - 1, b]:
            best = [one.mode for one in categoricals(online[end, b], rollout.mask[end, b])]
            value = value + GAMMA ** (end - t) * lagging[end, b, starts + torch.stack(best)].sum()
        errors.append(online[t, b, starts + rollout.discrete[t, b]].sum() - value)
    error = torch.stack(errors).abs()
    assert error.min() < 1 < error.max()
    loss = torch.where(error < 1, error**2 / 2, error - 0.5) if huber else error**2
    assert_agree(doubles(learner.compute_gradients(collected)), gradients_of(loss.mean(), weights))
