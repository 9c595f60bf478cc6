"""Plays a policy that is code and not a network, such as a heuristic to compare with."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from policies.errors import RunError, UsageError
from policies.parts import BadValue
from policies.spec import Spec
from rollout.envs.base import FAILURES, GroupStep, crashed
from rollout.envs.returned import shown

if TYPE_CHECKING:
    from policies.action_selection import Choice


@dataclass(frozen=True)
class Script:
    """`policy(obs, mask)` gives one agent's action. A class is made anew for each agent's episode.

    Without a `policy`, the actions are drawn uniformly from the legal ones. `noise` is the
    deviation of what is added to continuous actions, and the chance of a random choice.
    """

    name: str
    policy: Callable[..., Any] | None = None
    noise: float = 0.0


RANDOM = Script("random")
# A script as it plays one agent's episode. It takes the observation and the mask.
Instance = Callable[[Any, Any], Any]


class Reply(NamedTuple):
    """A script's action as `[C]` on our scale and `[K]`. In float64, it decodes as it was given."""

    continuous: np.ndarray
    discrete: np.ndarray


class ScriptRunner:
    """`as_action` turns what the script returns into the spaces' action, where the two differ."""

    def __init__(
        self,
        script: Script,
        spec: Spec,
        seed: tuple[int, ...],
        as_action: Callable[[Any], Any] | None = None,
    ) -> None:
        self._script, self._spec, self._rng = script, spec, np.random.default_rng(seed)
        self._as_action = as_action
        self._instances: dict[int, Instance] = {}

    def begin(self, agent: Any) -> Instance:
        """What answers in a new episode of `agent`."""
        try:
            return self._instance_for(agent)
        except FAILURES as error:
            raise crashed(self._script.name, error) from error

    def ask(self, instance: Instance, obs: Any, mask: np.ndarray | None) -> Reply:
        """About one observation. An action that is illegal, or none at all, is refused."""
        try:
            action = instance(obs, None if mask is None else mask.copy())
        except FAILURES as error:
            raise crashed(self._script.name, error) from error
        return self._checked(self._as_action(action) if self._as_action else action, mask)

    def choose(self, group_step: GroupStep, ours: np.ndarray | bool) -> "Choice":
        """Only the live rows that are `ours` are asked. The others get zeros.

        With noise, the `extras` are the `continuous` and `discrete` that the script gave.
        """
        from policies.action_selection import Choice  # imports torch, which the driver must not

        count, spec = len(group_step.live), self._spec
        continuous = np.zeros((count, spec.continuous))
        discrete = np.zeros((count, len(spec.branches)), np.int64)
        for row in np.flatnonzero(group_step.live & ours).tolist():
            mask = None if group_step.mask is None else group_step.mask[row]
            if self._script.policy is None:
                continuous[row], discrete[row] = self.random(mask)
                continue
            obs = group_step.given[row]
            if type(obs) is list and spec.parts[0].path:  # the copy of a Tuple's observation
                obs = tuple(obs)
            if group_step.first[row] or row not in self._instances:
                self._instances[row] = self.begin(spec.agents[row % len(spec.agents)])
            continuous[row], discrete[row] = self.ask(self._instances[row], obs, mask)
        if not self._script.noise:
            return Choice(continuous, discrete)
        meant = {"continuous": continuous, "discrete": discrete}
        return Choice(*self._with_noise(continuous, discrete, group_step.mask), extras=meant)

    def _with_noise(
        self, continuous: np.ndarray, discrete: np.ndarray, masks: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        rng, noise, discrete = self._rng, self._script.noise, discrete.copy()
        # Without a mask, only the network knows which rows of a set can be picked.
        if masks is not None or not any(part.picked for part in self._spec.parts):
            for row, branch in np.argwhere(rng.random(discrete.shape) < noise):
                _, choices = self.random(None if masks is None else masks[row])
                discrete[row, branch] = choices[branch]
        return continuous + noise * rng.standard_normal(continuous.shape, np.float32), discrete

    def random(self, mask: np.ndarray | None) -> tuple[np.ndarray, list[int]]:
        """An unbounded action is drawn from a standard normal distribution."""
        spec, rng = self._spec, self._rng
        bounded = np.isfinite(spec.limits).all(0)
        uniform = rng.uniform(*np.where(bounded, spec.limits, 0))
        normal = rng.normal(size=len(bounded))
        scores = rng.random(sum(spec.branches)) + (0 if mask is None else mask)
        branches = np.split(scores, spec.branch_starts[1:]) if spec.branches else []
        return np.where(bounded, uniform, normal), [int(one.argmax()) for one in branches]

    def _instance_for(self, agent: Any) -> Instance:
        policy: Any = self._script.policy
        policy = policy() if isinstance(policy, type) else policy
        signature = inspect.signature(policy)
        more = {"agent": agent} if "agent" in signature.parameters else {}
        for count in (2, 1):
            try:
                signature.bind(*[None] * count, **more)
            except TypeError:
                continue
            return lambda obs, mask: policy(*(obs, mask)[:count], **more)
        raise UsageError(f"{self._script.name} takes {signature}. Define it as policy(obs, mask).")

    def _checked(self, action: Any, mask: np.ndarray | None) -> Reply:
        try:
            (continuous,), (discrete,) = self._spec.encode_actions([action], "float64")
            if mask is not None and not mask[discrete + self._spec.branch_starts].all():
                raise BadValue(0, "the action is illegal under its mask")
        except BadValue as error:
            raise RunError(f"{self._script.name} returned {shown(action)}, but {error}.") from None
        return Reply(continuous, discrete)
