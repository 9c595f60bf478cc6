"""Runs one group's policy step by step, and keeps its agents' memory."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from policies.action_selection import Choice, Noise, selector
from policies.backends.compiled import as_array
from policies.config import WORTH_THREADS, Exploration
from policies.policy import Inputs, Policy
from policies.spec import AGENT_PART
from rollout.arrays import where, widened
from rollout.batch import Array, map_arrays
from rollout.compiled_inference import compiled_chooser
from rollout.envs.base import GroupStep


class RecurrentState(NamedTuple):
    """What `N` agents carry from one decision to the next."""

    memory: Array
    continuous: Array
    discrete: Array

    @classmethod
    def blank(cls, policy: Policy, count: int) -> "RecurrentState":
        return cls(
            np.zeros((count, policy.memory_size), np.float32),
            np.zeros((count, policy.continuous), np.float32),
            np.zeros((count, policy.branches.count), np.int64),
        )


class Exploring(NamedTuple):
    """How to choose at the global step `steps`, in environments at `places [B]` on the ladder.

    With `for_update`, a choice has the policy's extras, and `with_log_prob` its log-probability.
    """

    exploration: Exploration
    steps: int = 0
    places: np.ndarray = np.zeros(1)
    with_log_prob: bool = False
    for_update: bool = False


def ladder_places(rank: int, workers: int, envs: int) -> np.ndarray:
    """Where one worker's `envs` stand, from 0 to 1, among those of the `workers` that exist."""
    return (rank * envs + np.arange(envs)) / max(workers * envs - 1, 1)


def to_inputs(
    obs: dict[str, Array], mask: Array | None, first: Array, state: RecurrentState
) -> Inputs:
    """One row of `N` columns."""
    inputs = Inputs(obs, mask)
    if state.memory.shape[1]:
        inputs = Inputs(obs, mask, first, state.continuous, state.discrete, state.memory)
    return map_arrays(torch.from_numpy, inputs) if isinstance(first, np.ndarray) else inputs


def acting_threads(policies: Iterable[Policy]) -> int:
    """torch's present number of threads, or one for networks too small to gain from more."""
    size = sum(weights.numel() for policy in policies for weights in policy.parameters())
    return torch.get_num_threads() if size >= WORTH_THREADS else 1


class PolicyRunner:
    """For the `agents` of each of `envs` environments. It is greedy until told to `explore`.

    It takes and gives numpy arrays, wherever the policy is, or `in_tensors` that device's tensors.
    """

    def __init__(
        self,
        policy: Policy,
        agents: Sequence[Any],
        envs: int,
        noise: Noise,
        in_tensors: bool = False,
    ) -> None:
        self.policy, self.noise, self._agents = policy, noise, len(agents)
        self._device, self._in_tensors = policy.limits.device, in_tensors
        self._columns = envs * len(agents)
        self.state = RecurrentState.blank(policy, self._columns)
        self._identity = {}
        if policy.spec.has_identity:
            indices = np.array([policy.spec.index_of(agent) for agent in agents], np.int32)
            self._identity = {AGENT_PART: np.tile(indices, envs)[:, None]}
        if in_tensors:
            self.state, self._identity = map(self._uploaded, (self.state, self._identity))
        self.explore(Exploring(Exploration("greedy")))

    def _uploaded(self, arrays: Any) -> Any:
        return map_arrays(lambda array: torch.from_numpy(array).to(self._device), arrays)

    def explore(self, exploring: Exploring) -> None:
        exploration, steps, places, with_log_prob, _ = self._exploring = exploring
        epsilon = exploration.epsilons(steps, places).astype(np.float32).repeat(self._agents)
        epsilon = epsilon[np.arange(self._columns) % len(epsilon), None]
        how = exploration, steps, epsilon, self.noise, with_log_prob
        self.compiled = compiled_chooser(self.policy, *how)
        self.needs_torch = not (self.compiled and self.compiled.encodes)
        if not self.compiled:
            self._select = selector(exploration, steps, self._uploaded(epsilon), *how[3:])

    def fit(self, columns: int) -> None:
        """Makes room for more pooled agents."""
        if columns > self._columns:
            self._columns = columns
            self.state = map_arrays(partial(widened, count=columns), self.state)
            self.explore(self._exploring)

    def choose(self, step: GroupStep) -> Choice:
        """For all columns, whoever is live. If it `needs_torch`, call it under `torch.no_grad`."""
        if len(step.live) > self._columns:
            self.fit(len(step.live))
        compiled = self.compiled
        if compiled and compiled.encodes:
            return compiled.choose(compiled.features(step.obs), step.mask)

        inputs = to_inputs(step.obs | self._identity, step.mask, step.first, self.state)
        if compiled:
            features, remembered = self.policy.features(inputs)
            choice = compiled.choose(as_array(features), step.mask)
            memory = None if remembered is None else remembered.numpy()
        else:
            choice, memory = self._in_torch(inputs)
        if memory is not None:
            state = RecurrentState(memory, choice.continuous, choice.discrete)
            if step.waiting is not None:  # memory advances only when an agent chooses
                state = map_arrays(partial(where, step.waiting), self.state, state)
            self.state = state
        return choice

    def _in_torch(self, inputs: Inputs) -> tuple[Choice, Any]:
        if self._device.type != "cpu":
            inputs = map_arrays(lambda tensor: tensor.to(self._device), inputs)
        output = self.policy.forward(inputs)
        choice = self._select(self.policy, output)
        if self._exploring.for_update and (extras := self.policy.extras(output)):
            choice = choice._replace(extras=extras)
        if self._in_tensors:
            return choice, output.memory
        return map_arrays(_on_host, choice), map_arrays(_on_host, output.memory)


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)
