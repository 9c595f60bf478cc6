"""The actor-critic family: PPO, MAPPO, APPO, IMPALA and A3C.

They differ in their targets (GAE or V-trace), in whether the ratio is clipped, and in how many
gradient steps a batch gives.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from learner.algorithms.base import Delivery, GradientStepper, Scalar, Stats, decayed
from learner.inputs import (
    Outcome,
    dealt,
    global_state,
    mean_where,
    own_outcome,
    policy_inputs,
    team_outcome,
    unbound,
)
from learner.returns import Lambda, across_episodes, gae, shortfall, vtrace
from learner.rewards.streams import Streams
from policies.model import Model
from policies.networks.critics import StateValue
from policies.policy import Inputs
from rollout.batch import MultiAgentBatch, leaves, map_arrays

# GAE does not correct for the acting policy, so its samples are weighted, by at most this.
LARGEST_WEIGHT = 2.0
# A batch is valued and shuffled in chunks of this size, so that no whole copy of it is made.
MOST_NUMBERS_AT_ONCE = 2**22


@dataclass(frozen=True)
class PPOConfig:
    targets: Literal["gae", "vtrace"]
    lam: float
    epochs: int
    minibatch: int
    clip: float | None
    clip_final: float
    clip_each_part: bool
    value_clip: float | None
    value_weight: float
    entropy_weight: float
    entropy_final: float
    normalize_advantages: bool
    normalize_rewards: bool
    center_values: bool


class ValueTargets(NamedTuple):
    """`[..., streams]` on the critic's scale. `state` is given to a team's critic only."""

    target: Tensor
    before: Tensor
    live: Tensor
    state: dict[str, Tensor] | None = None


class PolicyTargets(NamedTuple):
    """`log_prob` is the policy's at the round's start. `advantage` has its importance weight."""

    inputs: Inputs
    continuous: Tensor
    discrete: Tensor
    log_prob: Tensor
    advantage: Tensor
    live: Tensor
    value: ValueTargets | None


class Targets(NamedTuple):
    groups: dict[str, PolicyTargets]
    team: ValueTargets | None


class ActorCritic:
    def __init__(self, model: Model, streams: Streams, config: PPOConfig) -> None:
        self.model, self.streams, self.config = model, streams, config

    def update(self, delivery: Delivery, progress: float, gradient_step: GradientStepper) -> Stats:
        rows = self.streams.apart(delivery.rows, learn=len(delivery.rows.live))
        targets = self.targets(rows, adapt=True)
        for minibatch in self.minibatches(targets, *rows.live.shape):
            stats = gradient_step(self.loss, minibatch)
        return stats

    def whole_loss(self, rows: MultiAgentBatch, progress: float) -> Tensor:
        targets = self.targets(self.streams.apart(rows, learn=0), adapt=False)
        return self.loss(map_arrays(_samples, targets), progress)[0]

    @torch.no_grad()
    def targets(self, rows: MultiAgentBatch, adapt: bool) -> Targets:
        """From rewards by stream. With `adapt`, the critics take on their level and scale."""
        team, groups = None, {}
        if (team_value := self.model.team) is not None:
            state = global_state(rows)
            value = self._in_chunks(self._team_value, state)
            outcome, finals = team_outcome(rows, 1.0), ~rows.live.unsqueeze(2)
            advantage, team = self._judge(team_value.critic, value[0], outcome, finals, None, adapt)
            team = team._replace(state=map_arrays(lambda part: part[:-1], state))

        for group, batch in rows.groups.items():
            inputs = policy_inputs(batch)
            # The last row has no action; any will do there.
            actions = (torch.cat([a, a[:1]]) for a in (batch.continuous, batch.discrete))
            log_prob, *value = self._in_chunks(partial(self._evaluate, group), inputs, *actions)
            log_prob = log_prob[:-1]
            ratio = torch.where(batch.live, (log_prob - batch.log_prob).sum(3).exp(), 1)
            own_value = None
            if team_value is None:
                outcome, finals = own_outcome(batch, 1.0), ~batch.live & batch.first[1:]
                critic = self.model.values[group]
                advantage, own_value = self._judge(critic, value[0], outcome, finals, ratio, adapt)
            weight = ratio.clamp(max=1 if self.config.targets == "vtrace" else LARGEST_WEIGHT)
            groups[group] = PolicyTargets(
                map_arrays(lambda tensor: tensor[: len(rows.live)], inputs),
                batch.continuous,
                batch.discrete,
                log_prob if self.config.clip_each_part else log_prob.sum(3, keepdim=True),
                torch.where(batch.live, advantage * weight, 0).unsqueeze(3),
                batch.live,
                own_value,
            )
        return Targets(groups, team)

    def _team_value(self, state: dict[str, Tensor]) -> list[Tensor]:
        assert self.model.team is not None
        return [self.model.team.critic.forward(self.model.state_features(state))]

    def _evaluate(self, group: str, inputs: Inputs, *action: Tensor) -> list[Tensor]:
        """The action's log-probability, and the output of the group's critic if it has one."""
        policy = self.model.policies[group]
        output = policy.forward(inputs)
        found = [policy.log_prob(output, *action)[0]]
        if critic := self.model.values.get(group):
            found.append(critic.forward(self.model.critic_features(output.features, inputs.obs)))
        return found

    def _in_chunks(self, function: Callable[..., list[Tensor]], *trees: Any) -> list[Tensor]:
        """`function` of samples `[N, ...]`, over `[T, B, A, ...]`, a few columns at a time."""
        tensors = [tensor for tree in trees for tensor in leaves(tree)]
        length, envs, agents = tensors[0].shape[:3]
        size, results = _columns_at_once(tensors), []
        for start in range(0, envs, size):
            columns = partial(_samples_of, slice(start, start + size))
            found = function(*(map_arrays(columns, tree) for tree in trees))
            results.append([x.view(length, -1, agents, x.shape[1]) for x in found])
        return [torch.cat(chunks, dim=1) for chunks in zip(*results, strict=True)]

    def _judge(
        self,
        critic: StateValue,
        predicted: Tensor,
        outcome: Outcome,
        finals: Tensor,
        ratio: Tensor | None,
        adapt: bool,
    ) -> tuple[Tensor, ValueTargets]:
        """The advantage of each row, and the critic's targets, which have an axis of streams.

        `predicted` is the critic's output, and `finals` are the rows that lie between two episodes.
        """
        config, streams, live = self.config, self.streams, outcome.live
        goes_on, counts = outcome.discount.unsqueeze(3), live.unsqueeze(3)
        if adapt and config.normalize_rewards:
            factor = critic.reward_scale.update(_samples(outcome.reward), live.flatten())
            critic.returns.rescale(factor)
        reward, value = outcome.reward / critic.reward_scale.unit, critic.returns.restore(predicted)
        discount = goes_on * streams.gammas
        lam: Lambda = config.lam
        if streams.flows is not None:
            discount = torch.where(streams.flows, streams.gammas, discount)
            reward, discount, value, counts, lam = across_episodes(
                reward, discount, value, counts, lam, finals.unsqueeze(3) & streams.flows
            )
        if adapt and config.center_values:
            value = value + critic.lift(shortfall(reward, discount, value, counts) * streams.heeded)
        if config.targets == "vtrace" and ratio is not None:
            target, advantage = vtrace(reward, discount, value, counts, ratio.unsqueeze(3), lam)
        else:
            advantage = gae(reward, discount, value, counts, lam)
            target = value[:-1] + advantage
        if adapt and config.normalize_rewards:
            critic.observe(_samples(target), live.flatten())

        weights = (streams.weights * critic.reward_scale.unit).double()
        spread = (weights / critic.returns.scale).norm().clamp(min=1e-100)
        advantage = advantage @ (weights / spread).to(advantage.dtype)
        if config.normalize_advantages:
            advantage = advantage - mean_where(live, advantage)
            advantage = advantage * (mean_where(live, advantage.square()) + 1e-12).rsqrt()
        scaled = critic.returns.forward
        return advantage, ValueTargets(scaled(target), scaled(value[:-1]), live)

    def minibatches(self, targets: Targets, length: int, envs: int) -> Iterator[Targets]:
        """Shuffled rows, or with memory shuffled columns.

        The last minibatch is padded with rows from the first, to keep its shape.
        """
        if self.config.minibatch >= length * envs:  # one holds all, so there is nothing to shuffle
            yield from [map_arrays(_samples, targets)] * self.config.epochs
            return
        recurrent = self.model.model_config.memory != "none"
        if not recurrent:
            targets = map_arrays(lambda tensor: tensor.flatten(0, 1).unsqueeze(0), targets)
        columns = envs if recurrent else envs * length
        size = max(self.config.minibatch // (length if recurrent else 1), 1)
        at_once = max(_columns_at_once(leaves(targets)) // size, 1)
        device = next(iter(targets.groups.values())).live.device
        for _ in range(self.config.epochs):
            order = torch.randperm(columns, device=device)
            order = torch.cat([order, order[: -columns % size]])
            for some in order.split(at_once * size):
                shuffled = map_arrays(partial(_in_order, some, count := len(some) // size), targets)
                yield from unbound(shuffled, count)

    def loss(self, targets: Targets, progress: Scalar) -> tuple[Tensor, Stats]:
        """On samples `[N, ...]`. With several groups, the statistics are the last one's."""
        config, losses = self.config, []
        stats: Stats = {}
        entropy_weight = decayed(config.entropy_weight, config.entropy_final, progress)
        for group, own in targets.groups.items():
            policy = self.model.policies[group]
            output = policy.forward(own.inputs)
            log_prob, entropy = policy.log_prob(output, own.continuous, own.discrete)
            if not config.clip_each_part:
                log_prob = log_prob.sum(1, keepdim=True)
            if config.clip is None:
                gain = log_prob * own.advantage
            else:
                clip = decayed(config.clip, config.clip_final, progress)
                gain = clipped_gain(log_prob - own.log_prob, own.advantage, clip)
            gain, entropy = gain.sum(1), entropy.sum(1)
            total = gain + entropy_weight * entropy
            if own.value is not None:
                features = self.model.critic_features(output.features, own.inputs.obs)
                error = self._value_error(self.model.values[group], features, own.value)
                total = torch.sub(total, error.sum(1), alpha=config.value_weight)
                stats |= self._by_stream(error, own.live)
            losses.append(-mean_where(own.live, total))
            stats["policy_gain"], stats["entropy"] = (gain, own.live), (entropy, own.live)

        if self.model.team is not None and (team := targets.team) and team.state is not None:
            features = self.model.state_features(team.state)
            error = self._value_error(self.model.team.critic, features, team)
            losses.append(config.value_weight * mean_where(team.live, error.sum(1)))
            stats |= self._by_stream(error, team.live)
        return sum(losses[1:], losses[0]), stats

    def _value_error(self, critic: StateValue, features: Tensor, targets: ValueTargets) -> Tensor:
        value = critic.forward(features)
        error = torch.nn.functional.mse_loss(value, targets.target, reduction="none")
        if (clip := self.config.value_clip) is not None:
            near = targets.before + (value - targets.before).clamp(-clip, clip)
            error = torch.maximum(error, (near - targets.target).square())
        return error if self.streams.plain else error * self.streams.heeded

    def _by_stream(self, error: Tensor, live: Tensor) -> Stats:
        names = [
            "value_loss",
            *(f"{name}_value_loss" for name in self.model.model_config.streams[1:]),
        ]
        return {name: (x, live) for name, x in zip(names, error.detach().unbind(1), strict=True)}

    def to_arrays(self) -> dict[str, Any]:
        return {}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        """The model and the optimiser hold everything."""


def clipped_gain(log_ratio: Tensor, advantage: Tensor, clip: Scalar) -> Tensor:
    """PPO's surrogate (Schulman et al. 2017), in a form that is cheap to differentiate.

    min(r A, clip(r) A) is r A, capped at A + clip |A|.
    """
    cap = advantage + clip * advantage.abs()
    return (log_ratio.clamp(max=20).exp() * advantage).clamp(max=cap)


def _samples(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 2)


def _samples_of(columns: slice, tensor: Tensor) -> Tensor:
    return _samples(tensor[:, columns])


def _columns_at_once(tensors: list[Tensor]) -> int:
    """How many columns of these `[T, B, ...]` tensors make one chunk."""
    return max(MOST_NUMBERS_AT_ONCE // sum(tensor[:, 0].numel() for tensor in tensors), 1)


def _in_order(order: Tensor, count: int, tensor: Tensor) -> Tensor:
    """`tensor[:, order]`, dealt. With one row, selecting along the first axis is much faster."""
    if len(tensor) == 1:
        return dealt(tensor[0].index_select(0, order).unsqueeze(0), count)
    return dealt(tensor.index_select(1, order), count)
