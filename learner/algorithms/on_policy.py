"""What updates on fresh rollouts share: advantages, value targets, minibatches and epochs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from learner import losses
from learner.algorithms.base import (
    TEAM,
    Context,
    Minibatch,
    Samples,
    TeamSamples,
    TrainBatch,
    Update,
)
from learner.bounds import pulled_to_bounds
from learner.horizon.shaping import Potential, fit_to_rollout, shaping_of
from learner.inputs import (
    Outcome,
    as_samples,
    batch_mean,
    columns_at_once,
    global_state,
    in_chunks,
    own_outcome,
    policy_inputs,
    split_columns,
    take_rows,
    team_outcome,
)
from learner.returns import Lambda, across_episodes, gae, value_offset, vtrace
from learner.schedules import Schedule
from learner.statistics import Stats
from policies.networks.critics import StateValue
from policies.policy import Inputs
from rollout.batch import Batch, MultiAgentBatch, leaves, map_arrays

# GAE does not correct for the acting policy, so its samples are weighted, by at most this.
LARGEST_WEIGHT = 2.0
# An adaptive learning rate moves by this factor in a round, within this range of `lr`.
LR_STEP, LR_RANGE = 1.5, (0.01, 10.0)

# The statistics of each minibatch of an epoch, by group.
Epoch = Sequence[Mapping[str, Stats]]


class Estimate(NamedTuple):
    """Each row's advantage, and by stream, `[T, B, A, S]`, the advantage in the rewards' own units,
    and the value's target and the value on the critic's scale.
    """

    advantage: Tensor
    by_stream: Tensor | None
    target: Tensor
    value: Tensor


class OnPolicyConfig(Protocol):
    lam: float
    epochs: int
    minibatch: int
    value_clip: float | None
    value_weight: float
    normalize_advantages: bool
    normalize_rewards: bool
    center_values: bool
    popart: bool
    target_kl: float | None
    lr_schedule: Schedule


class OnPolicyUpdate(Update):
    """Its Samples have `advantage [N]` and `log_prob [N, parts]`, and for `value_loss` their
    `target` and `value`. With the critic "value", or a team's, advantages are GAE, or with
    `vtrace` corrected for the policy that acted. With no critic, they are what `advantage` gives.
    """

    def __init__(self, context: Context, settings: OnPolicyConfig, vtrace: bool = False) -> None:
        super().__init__(context)
        self.settings, self.vtrace = settings, vtrace
        others = self.model.config.streams[1:]
        self.value_loss_names = ["value_loss", *(f"{name}_value_loss" for name in others)]

    def update(self, train_batch: TrainBatch) -> None:
        rows = train_batch.rows
        batch = self.step.compiled_targets(rows) or self.with_targets(rows, adapt=True)
        batch = pulled_to_bounds(self.model, batch)
        # A KL target is checked after each epoch. Otherwise all epochs are shuffled in one go.
        at_once = self.settings.epochs if self.settings.target_kl is None else 1
        for _ in range(self.settings.epochs // at_once):
            epoch = self.learn_epochs(batch, at_once)
            if self.passes_target_kl(epoch):
                break
        self.adapt_lr(epoch)

    def whole_batch(self, rows: MultiAgentBatch) -> Minibatch:
        batch = pulled_to_bounds(self.model, self.with_targets(rows, adapt=False))
        return map_arrays(as_samples, batch)

    def with_targets(self, rows: MultiAgentBatch, adapt: bool) -> Minibatch:
        """`rows` as samples, still `[T, B, A, ...]`.

        With `adapt`, reward signals learn from them, and critics take on their level and scale.
        """
        rows = self.streams.apart(self.keeping_rewards(rows), learn=len(rows.live) if adapt else 0)
        with torch.no_grad():
            return self._samples(rows, adapt)

    def advantage(self, group: str, batch: Batch) -> Tensor | None:
        """`[T, B, A]`, for an update with no critic. `batch.reward` sums the weighted streams."""
        return None

    def _samples(self, rows: MultiAgentBatch, adapt: bool) -> Minibatch:
        batch: Minibatch = {}
        team: Minibatch = {}
        potentials: dict[str, Potential] = {}
        if self.horizon.is_found:  # for the environment's stream, which also takes the costs' part
            groups = {g: b._replace(reward=b.reward[..., 0]) for g, b in rows.groups.items()}
            gamma = self.streams.gammas[0]
            potentials = self.horizon.potentials(rows._replace(groups=groups), gamma, adapt)
        if self.model.team is not None:
            team[TEAM], estimates = self.team_targets(rows, list(potentials.values()), adapt)

        for group, own in rows.groups.items():
            inputs = policy_inputs(own)
            # The last row has no action; any will do there.
            actions = (torch.cat([a, a[:1]]) for a in (own.continuous, own.discrete))
            log_prob, *outputs = in_chunks(partial(self._evaluate, group), inputs, *actions)
            ratio = torch.where(own.live, (log_prob[:-1] - own.log_prob).sum(3).exp(), 1)
            samples = self.samples_of(own, inputs, len(rows.live))._replace(log_prob=log_prob[:-1])
            if outputs:
                outcome, finals = own_outcome(own, 1.0), ~own.live & own.first[1:]
                timed = [potentials[group]] if group in potentials else []
                estimate = self._estimate(group, outputs[0], outcome, finals, ratio, timed, adapt)
                samples = samples._replace(target=estimate.target, value=estimate.value)
            elif team:
                estimate = estimates[group]
            if outputs or team:
                advantage: Tensor | None = estimate.advantage
                samples = samples._replace(advantages=self._by_name(estimate.by_stream, own.live))
            else:
                summed = own._replace(reward=own.reward @ self.streams.weights)
                advantage = _checked_advantage(self.advantage(group, summed), own.live)
            if advantage is not None:
                weight = ratio.clamp(max=1 if self.vtrace else LARGEST_WEIGHT)
                samples = samples._replace(advantage=torch.where(own.live, advantage * weight, 0))
            batch[group] = samples
        return batch | team

    def team_targets(
        self, rows: MultiAgentBatch, potentials: Sequence[Potential], adapt: bool
    ) -> tuple[TeamSamples, dict[str, Estimate]]:
        """What the team's critic learns from, and each group's advantages."""
        state = global_state(rows)
        (predicted,) = in_chunks(self._team_value, state)
        team = self.team_estimate(rows, predicted, potentials, adapt)
        state = map_arrays(lambda part: part[:-1], state)
        samples = TeamSamples(state, rows.live.unsqueeze(2), team.target, {}, value=team.value)
        return samples, dict.fromkeys(rows.groups, team)

    def team_estimate(
        self, rows: MultiAgentBatch, predicted: Tensor, potentials: Sequence[Potential], adapt: bool
    ) -> Estimate:
        """Of the team as one agent, whose critic has `predicted [T + 1, B, 1, S]`."""
        outcome, finals = team_outcome(rows, 1.0), ~rows.live.unsqueeze(2)
        return self._estimate(TEAM, predicted, outcome, finals, None, potentials, adapt)

    def _by_name(self, by_stream: Tensor | None, live: Tensor) -> dict[str, Tensor] | None:
        if by_stream is None:
            return None
        pairs = zip(self.model.config.streams, by_stream.unbind(3), strict=True)
        return {name: torch.where(live, advantage, 0) for name, advantage in pairs}

    def _critic(self, group: str) -> StateValue:
        critic = self.model.team.critic if self.model.team else self.model.critics.get(group)
        if not isinstance(critic, StateValue):
            raise TypeError('values need an Algorithm with critic="value"')
        return critic

    def _team_value(self, state: dict[str, Tensor]) -> list[Tensor]:
        return [self._critic(TEAM).forward(self.model.state_features(state))]

    def _evaluate(self, group: str, inputs: Inputs, *action: Tensor) -> list[Tensor]:
        """The action's log-probability, and the output of the group's critic if it has one."""
        policy = self.model.policies[group]
        output = policy.forward(inputs)
        found = [policy.log_prob(output, *action)[0]]
        if group in self.model.critics:
            features = self.model.critic_features(group, output.features, inputs.obs)
            found.append(self._critic(group).forward(features))
        return found

    def _estimate(
        self,
        group: str,
        predicted: Tensor,
        outcome: Outcome,
        finals: Tensor,
        ratio: Tensor | None,
        potentials: Sequence[Potential],
        adapt: bool,
    ) -> Estimate:
        """`predicted` is the critic's output, and `finals` are the rows between two episodes.
        `potentials` are those of the groups that this critic values.
        """
        settings, streams, critic = self.settings, self.streams, self._critic(group)
        live = outcome.live
        if adapt and settings.normalize_rewards:
            factor = critic.reward_scale.update(as_samples(outcome.reward), live.flatten())
            critic.returns.rescale(factor)
        reward, value = outcome.reward / critic.reward_scale.unit, critic.returns.restore(predicted)
        value = self.once_paid(critic, value, torch.zeros_like(value))
        if potentials:
            unit, onward = critic.reward_scale.unit, outcome.discount * streams.gammas[0]
            if adapt:
                own = Outcome(streams.net_of_costs(outcome.reward), onward, live)
                fit_to_rollout(potentials, own, streams.net_of_costs(value * unit), settings.lam)
            reward[..., 0] += shaping_of(potentials, live) / unit[0]
        discount, counts = outcome.discount.unsqueeze(3) * streams.gammas, live.unsqueeze(3)
        lam: Lambda = settings.lam
        if streams.non_episodic is not None:
            discount = torch.where(streams.non_episodic, streams.gammas, discount)
            reward, discount, value, counts, lam = across_episodes(
                reward, discount, value, counts, lam, finals.unsqueeze(3) & streams.non_episodic
            )
        if adapt and settings.center_values:
            value = value + critic.lift(
                value_offset(reward, discount, value, counts) * streams.active
            )
        if self.vtrace and ratio is not None:
            target, advantage = vtrace(reward, discount, value, counts, ratio.unsqueeze(3), lam)
        else:
            advantage = gae(reward, discount, value, counts, lam)
            target = value[:-1] + advantage
        if adapt and settings.normalize_rewards:
            observe = critic.observe if settings.popart else critic.returns.pool
            observe(as_samples(target), live.flatten())
        target, value = critic.returns.forward(target), critic.returns.forward(value[:-1])
        if adapt:
            explained = _explained_variance(value[..., 0], target[..., 0], live)
            self.statistics.add(group, {"explained_variance": explained})
        return Estimate(*self.weighted(critic, advantage, live), target, value)

    def once_paid(self, critic: StateValue, predicted: Tensor, until_then: Tensor) -> Tensor:
        """Until a stream has paid, its critic is noise, which standardising would magnify."""
        if not self.settings.normalize_rewards:
            return predicted
        return torch.where(critic.reward_scale.count > 0, predicted, until_then)

    def weighted(
        self, critic: StateValue, advantage: Tensor, live: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """An Estimate's two advantages, from `advantage [T, B, A, S]` in the learned unit."""
        weights = (self.streams.weights * critic.reward_scale.unit).double()
        spread = (weights / critic.returns.scale).norm().clamp(min=1e-100)
        by_stream = advantage * critic.reward_scale.unit if self.whole_steps else None
        weights = (weights / spread).to(advantage.dtype)
        if not self.settings.normalize_advantages:
            return advantage @ weights, by_stream
        # Costs count apart in the deviation, so where they cancel the rewards, little is left.
        first = self.streams.first_cost
        parts = [advantage[..., :first] @ weights[:first]]
        parts += (advantage[..., first:] * weights[first:]).unbind(3)
        parts = [part - batch_mean(live, part) for part in parts]
        variance = batch_mean(live, reduce(torch.add, map(torch.square, parts)))
        return reduce(torch.add, parts) * (variance + 1e-12).rsqrt(), by_stream

    def learn_epochs(self, batch: Minibatch, epochs: int = 1) -> Epoch:
        """Calls `learn` with each minibatch of each epoch."""
        return [stats for stack in self._stacks(batch, epochs) for stats in self.learn_each(stack)]

    def _stacks(self, batch: Minibatch, epochs: int) -> Iterator[Minibatch]:
        """Minibatches of shuffled rows, or with memory of shuffled columns: `[count, N, ...]`.

        An epoch's last minibatch is padded with rows from its first, to keep its shape.
        """
        live = next(iter(batch.values())).live
        length, envs = live.shape[:2]
        if self.settings.minibatch >= length * envs:  # there is nothing to shuffle
            yield from [map_arrays(lambda tensor: as_samples(tensor).unsqueeze(0), batch)] * epochs
            return
        recurrent = self.model.config.memory != "none"
        columns = envs if recurrent else envs * length
        size = max(self.settings.minibatch // (length if recurrent else 1), 1)
        orders = [torch.randperm(columns, device=live.device) for _ in range(epochs)]
        order = torch.cat([part for one in orders for part in (one, one[: -columns % size])])
        at_once = columns_at_once(leaves(batch)) * (columns // envs)
        for some in order.split(max(at_once // size, 1) * size):
            select = _select_columns if recurrent else _select_rows
            yield map_arrays(partial(select, some, len(some) // size), batch)

    def value_loss(
        self, group: str, features: Tensor, samples: Samples | TeamSamples
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The critic's loss on its `features`, `[N]`, and that of each stream as statistics."""
        value = self._critic(group).forward(features)
        error = losses.value_loss(value, samples.target, samples.value, self.settings.value_clip)
        if not self.streams.plain:
            error = error * self.streams.active
        return error.sum(1), dict(zip(self.value_loss_names, error.detach().unbind(1), strict=True))

    def passes_target_kl(self, epoch: Epoch) -> bool:
        target = self.settings.target_kl
        return target is not None and _largest_kl(epoch) > target

    def adapt_lr(self, epoch: Epoch) -> None:
        """From a round's last epoch, steers the KL towards its target (Rudin et al. 2021)."""
        if self.settings.lr_schedule != "adaptive" or not self.settings.target_kl:
            self.lr_factor = 1.0
            return
        share = _largest_kl(epoch) / self.settings.target_kl
        change = 1 / LR_STEP if share > 2 else LR_STEP if 0 < share < 0.5 else 1
        self.lr_factor = min(max(self.lr_factor * change, LR_RANGE[0]), LR_RANGE[1])


def _checked_advantage(advantage: Tensor | None, live: Tensor) -> Tensor | None:
    if advantage is not None and advantage.shape != live.shape:
        raise ValueError(
            f"advantage() must return one number for each row, {tuple(live.shape)}, and gave "
            f"{tuple(advantage.shape)}"
        )
    return advantage


def _largest_kl(epoch: Epoch) -> float:
    """The mean `approx_kl` of the group that moved most. It waits for the device."""
    groups = [group for group, stats in epoch[0].items() if "approx_kl" in stats]
    if not groups:
        raise ValueError('`target_kl` needs a loss that reports "approx_kl" for each sample')
    means = []
    for group in groups:
        live, kl = (torch.cat([stats[group][k] for stats in epoch]) for k in ("live", "approx_kl"))
        means.append(batch_mean(live, kl))
    return float(torch.stack(means).max())


def _explained_variance(value: Tensor, target: Tensor, live: Tensor) -> Tensor:
    """1 where the critic foresaw its targets, 0 where it did no better than their mean."""
    both = torch.stack([target - value, target]).flatten(1)
    live, count = live.flatten(), live.sum().clamp(min=1)
    centered = both - torch.where(live, both, 0).sum(1, keepdim=True) / count
    residual, total = torch.where(live, centered, 0).square().sum(1)
    return torch.where(total > 0, 1 - residual / total, 0)


def _select_columns(order: Tensor, count: int, tensor: Tensor) -> Tensor:
    return split_columns(tensor.index_select(1, order), count)


def _select_rows(order: Tensor, count: int, tensor: Tensor) -> Tensor:
    """Of `tensor [T, B, A, ...]`, the rows at `order` among all `T * B`, as `count` minibatches."""
    agents, *rest = tensor.shape[2:]
    return take_rows(tensor, 2, order, (count, len(order) // count * agents, *rest))
