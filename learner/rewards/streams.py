"""The environment's reward, every signal's and every constraint's cost, side by side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from learner.inputs import mean_where, policy_inputs, sum_of_means
from learner.optimizer import Adam, gradients_of
from learner.rewards.costs import Costs
from learner.rewards.signal import RewardSignal, Transitions
from learner.statistics import Statistics
from policies.errors import RunError, UsageError
from policies.model import Model, load_arrays, to_arrays, use_kernels
from policies.networks.encoders import Encoder
from policies.networks.normalizer import Normalizer
from policies.spec import CLOCK_PART
from rollout.batch import Batch, MultiAgentBatch, Rollout, map_arrays

MAX_GRAD_NORM = 10.0
# A novelty reward can be tiny throughout, and must still come out at a deviation of one.
SMALLEST_VARIANCE = 1e-20


@dataclass(frozen=True)
class Stream:
    """`make` gives a group's signal. The environment's stream has none."""

    name: str
    weight: float
    gamma: float
    make: Callable[[str], RewardSignal] | None = None
    lr: float = 1e-3
    minibatch: int = 256


class _Source(nn.Module):
    """One stream's signal for one group, with what trains and scales it."""

    def __init__(self, stream: Stream, signal: RewardSignal, device: torch.device) -> None:
        super().__init__()
        self.stream, self.signal = stream, signal
        self.deviation = Normalizer(1, floor=SMALLEST_VARIANCE)
        self.to(device)
        self.encoders = [module for module in signal.modules() if isinstance(module, Encoder)]
        trained = {name: p for name, p in signal.named_parameters() if p.requires_grad}
        self.optimizer = Adam(trained, MAX_GRAD_NORM) if trained else None
        self.finite = torch.ones((), dtype=torch.bool, device=device)

    @torch.no_grad()
    def reward(self, steps: Transitions, adapt: bool) -> Tensor:
        reward = self.signal.reward(steps)
        if not isinstance(reward, Tensor) or reward.shape != steps.live.shape:
            found = tuple(reward.shape) if isinstance(reward, Tensor) else type(reward).__name__
            raise UsageError(
                f"reward() of the stream `{self.stream.name}` must return a tensor of shape "
                f"{tuple(steps.live.shape)}, one number for each step. It returned {found}."
            )
        reward = torch.where(steps.live, reward.float(), 0)
        self.finite &= reward.isfinite().all()
        reward = reward.nan_to_num(0, 0, 0)
        if self.signal.novelty and adapt:
            self.deviation.pool(reward.unsqueeze(1), steps.live)
        return reward * self.deviation.scale

    def learn(self, steps: Transitions, count: int, report: Callable[..., None]) -> None:
        """One pass over the first `count` steps. `report` gets the losses and `live`."""
        if type(self.signal).losses is RewardSignal.losses:
            return
        size = min(self.stream.minibatch, count)
        order = torch.randperm(count, device=steps.live.device)
        for picks in order[: count - count % size].split(size):
            some = map_arrays(lambda tensor, picks=picks: tensor.index_select(0, picks), steps)
            if not (losses := self.signal.losses(some)):
                continue
            loss = mean_where(some.live, torch.stack(list(losses.values())).sum(0))
            if self.optimizer:
                loss = sum_of_means([(loss, some.live)])
                gradients = gradients_of(loss, list(self.optimizer.parameters.values()))
                self.optimizer.apply(gradients, self.stream.lr, loss)
            report({f"{self.stream.name}_{k}_loss": x for k, x in losses.items()}, some.live)


class Streams:
    """`weights`, `active`, `gammas` and `non_episodic` are `[S]`, like the critic's outputs.

    A stream of weight 0 is not `active`. Its value would shape the layers that all heads share.
    The `costs` come last. They are always active, and their weights change in place, on the device.
    """

    def __init__(
        self,
        model: Model,
        streams: Sequence[Stream],
        statistics: Statistics,
        costs: Costs | None = None,
    ) -> None:
        self.model, device = model, next(model.parameters()).device
        self.sources = {
            group: [_Source(s, s.make(group), device) for s in streams if s.make]
            for group in model.policies
        }
        novel = [source.signal.novelty for source in next(iter(self.sources.values()))]
        self.costs, self.first_cost = costs.to(device) if costs else None, len(streams)
        self._env_weight = abs(streams[0].weight) or 1.0
        for name in costs.names if costs else ():
            streams, novel = [*streams, Stream(name, 0.0, streams[0].gamma)], [*novel, False]
        self.plain = not novel and streams[0].weight == 1
        self.weights = torch.tensor([stream.weight for stream in streams], device=device)
        self.active = (self.weights != 0).float()
        self.active[self.first_cost :] = 1
        self.gammas = torch.tensor([stream.gamma for stream in streams], device=device)
        self.non_episodic = torch.tensor([False, *novel], device=device) if any(novel) else None
        self.statistics = statistics

    def use_kernels(self) -> None:
        for source in self._named().values():
            use_kernels(source)
            if source.optimizer:
                source.optimizer.use_kernels()

    def observe(self, rows: MultiAgentBatch) -> None:
        """Call once with each new batch."""
        for group, sources in self.sources.items():
            for encoder in (encoder for source in sources for encoder in source.encoders):
                steps = self._steps(group, rows.groups[group])
                encoder.observe(steps.obs, steps.live)
        if self.costs:
            self.costs.observe(rows)
            self._weigh_costs(self.costs)

    def add_episodes(self, rollouts: Sequence[Rollout]) -> None:
        """Before `observe`, so that the weights follow the costs of the episodes that ended."""
        if self.costs:
            self.costs.add_episodes(rollouts)

    def _weigh_costs(self, costs: Costs) -> None:
        self.weights[self.first_cost :] = -self._env_weight * costs.prices()

    def multipliers(self) -> dict[str, float]:
        """By the name of their metric. It reads the device."""
        if not self.costs:
            return {}
        names = (f"{name}_multiplier" for name in self.costs.names)
        return dict(zip(names, self.costs.prices().tolist(), strict=True))

    def net_of_costs(self, by_stream: Tensor) -> Tensor:
        """Of `[..., S]` in the rewards' own units, the environment's, less the costs' price."""
        if not self.costs:
            return by_stream[..., 0]
        costs = slice(self.first_cost, None)
        return by_stream[..., 0] + by_stream[..., costs] @ self.weights[costs] / self._env_weight

    def apart(self, rows: MultiAgentBatch, learn: int) -> MultiAgentBatch:
        """With rewards `[T, B, A, S]`. The signals then learn from the first `learn` rows."""
        groups = {}
        for group, batch in rows.groups.items():
            rewards, report = {"env_reward": batch.reward}, partial(self.statistics.add, group)
            if sources := self.sources[group]:
                steps = self._steps(group, batch)
            for source in sources:
                reward = source.reward(steps, adapt=learn > 0).view_as(batch.reward)
                rewards[f"{source.stream.name}_reward"] = reward
                if learn:
                    source.learn(steps, batch.live[:learn].numel(), report)
            if sources and learn:
                report({name: x.flatten() for name, x in rewards.items()}, batch.live.flatten())
            costs = self.costs.of(batch) if self.costs else ()
            groups[group] = batch._replace(reward=torch.stack([*rewards.values(), *costs], dim=3))
        return rows._replace(groups=groups)

    def summed(self, rows: MultiAgentBatch, learn: int) -> MultiAgentBatch:
        """With the weighted sum of the streams as the reward."""
        if self.plain:
            return rows
        groups = self.apart(rows, learn).groups.items()
        summed = {g: batch._replace(reward=batch.reward @ self.weights) for g, batch in groups}
        return rows._replace(groups=summed)

    def _steps(self, group: str, batch: Batch) -> Transitions:
        obs = {name: x for name, x in policy_inputs(batch).obs.items() if name != CLOCK_PART}
        steps = Transitions(
            map_arrays(lambda part: part[:-1], obs),
            self.model.policies[group].executed(batch.continuous),
            batch.discrete,
            map_arrays(lambda part: part[1:], obs),
            batch.terminated,
            batch.live,
        )
        return map_arrays(lambda tensor: tensor.flatten(0, 2), steps)

    def modules(self) -> list[nn.Module]:
        return [*self._named().values(), *filter(None, [self.costs])]

    def refuse_faults(self) -> None:
        for source in self._named().values():
            if not source.finite:
                raise RunError(
                    f"The reward stream `{source.stream.name}` gave NaN or infinity. "
                    "Fix its reward(), or lower its `lr`."
                )

    def to_arrays(self) -> dict[str, Any]:
        signals = {
            name: {"module": to_arrays(s), "optimizer": s.optimizer and s.optimizer.to_arrays()}
            for name, s in self._named().items()
        }
        return signals | ({"costs": self.costs.to_arrays()} if self.costs else {})

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        for name, source in self._named().items():
            load_arrays(source, arrays[name]["module"])
            if source.optimizer:
                source.optimizer.load_arrays(arrays[name]["optimizer"])
        if self.costs:
            self.costs.load_arrays(arrays["costs"])
            self._weigh_costs(self.costs)

    def _named(self) -> dict[str, _Source]:
        return {f"{g}/{s.stream.name}": s for g, sources in self.sources.items() for s in sources}
