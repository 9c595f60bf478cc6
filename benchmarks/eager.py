"""Gradient steps as plain eager PyTorch has them, on data that is on the device already."""

import copy
from itertools import pairwise

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn.functional import mse_loss


def mlp(sizes, activation):
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def gradient_step(optimizer, loss, max_norm=None):
    optimizer.zero_grad()
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()


def ppo(device, minibatch, pixels=False):
    if pixels:
        sizes = (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
        layers = [layer for size in sizes for layer in (nn.Conv2d(*size), nn.ReLU())]
        trunk = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU())
        heads, shape = (nn.Linear(512, 2), nn.Linear(512, 1)), (4, 84, 84)
    else:
        trunk, heads, shape = nn.Identity(), [mlp([4, 64, 64, n], nn.Tanh) for n in (2, 1)], (4,)
    trunk, actor, critic = networks = nn.ModuleList([trunk, *heads]).to(device)
    optimizer, rows = torch.optim.Adam(networks.parameters()), 4 * minibatch
    obs, action = torch.rand(rows, *shape).to(device), torch.randint(2, (rows,)).to(device)
    before, advantage, target = torch.randn(3, rows).to(device)

    def step():
        picks = torch.randint(rows, (minibatch,), device=device)
        features, own = trunk(obs[picks]), advantage[picks]
        policy = Categorical(logits=actor(features), validate_args=False)
        ratio = (policy.log_prob(action[picks]) - before[picks]).exp()
        gain = torch.min(ratio * own, ratio.clamp(0.8, 1.2) * own) + 0.01 * policy.entropy()
        gradient_step(optimizer, mse_loss(critic(features)[:, 0], target[picks]) - gain.mean(), 0.5)

    return step


def sac(device, minibatch):
    actor = mlp([3, 256, 256, 2], nn.ReLU).to(device)
    critics = nn.ModuleList(mlp([4, 256, 256, 1], nn.ReLU) for _ in range(2)).to(device)
    targets, log_alpha = copy.deepcopy(critics), torch.zeros(1, device=device, requires_grad=True)
    optimizers = list(
        map(torch.optim.Adam, (critics.parameters(), actor.parameters(), [log_alpha]))
    )
    replay = torch.rand(10_000, 8).to(device)

    def act(obs, critics):
        mean, log_std = actor(obs).chunk(2, 1)
        policy = Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        action = (raw := policy.rsample()).tanh()
        log_prob = policy.log_prob(raw) - (1 + 1e-6 - action.square()).log()
        q = torch.min(*(critic(torch.cat([obs, action], 1)) for critic in critics))
        return q - log_alpha.detach().exp() * log_prob, log_prob

    def step():
        rows = replay[torch.randint(len(replay), (minibatch,), device=device)]
        with torch.no_grad():
            target = rows[:, 4:5] + 0.99 * act(rows[:, 5:], targets)[0]
        gradient_step(
            optimizers[0], sum(mse_loss(critic(rows[:, :4]), target) for critic in critics)
        )
        value, log_prob = act(rows[:, :3], critics)
        gradient_step(optimizers[1], -value.mean())
        gradient_step(optimizers[2], (log_alpha * (1 - log_prob.detach())).mean())
        for trailing, online in zip(targets.parameters(), critics.parameters(), strict=True):
            trailing.data.lerp_(online.data, 0.005)

    return step
