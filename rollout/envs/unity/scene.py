"""A Unity scene as an environment: its settings, and its steps as Unity's own messages."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from policies.errors import UsageError
from rollout.envs.unity import side_channels
from rollout.envs.unity.build import find_executable

if TYPE_CHECKING:
    from rollout.envs.unity.connection import Connection

EDITOR_PORT = 5004
RESET = 1
# These can change while a build runs.
ENGINE = "width", "height", "quality_level", "time_scale", "target_frame_rate", "capture_frame_rate"
CHANGEABLE = *ENGINE, "parameters"
POSITIVE = "width", "height", "time_scale", "timeout_s", "num_areas", "probe_steps", "team_size"
ACCEPTED: dict[Any, Any] = {float: int | float, list[str]: list | tuple, dict[str, Any]: Mapping}


class Message(NamedTuple):
    """`infos` has by brain, such as `Striker?team=1`, the AgentInfos of those that ask or end."""

    infos: dict[str, Sequence[Any]]
    statistics: list[tuple[str, float, str]]


@dataclass(eq=False)
class UnityScene:
    """The build at the first of the `places` that has one, or with none of those the Editor.

    The other fields are its `env_args`, which docs/unity.md explains. It connects at its first
    reset. `brains` has the BrainParameters that have come since.
    """

    places: Sequence[Path]
    worker_index: int
    arguments: list[str] = field(default_factory=list)
    no_graphics: bool = False
    time_scale: float = 20.0
    width: int = 84
    height: int = 84
    quality_level: int = 5
    target_frame_rate: int = -1
    capture_frame_rate: int = 60
    base_port: int | None = None
    timeout_s: float = 60.0
    num_areas: int = 1
    parameters: dict[str, Any] = field(default_factory=dict)
    probe_steps: int = 500
    team_size: int | None = None

    def __post_init__(self) -> None:
        self._check()
        self.brains: dict[str, Any] = {}
        self._connection: Connection | None = None
        self._unsent = True

    def _check(self) -> None:
        for one in fields(self)[2:]:
            value = getattr(self, one.name)
            if not isinstance(value, ACCEPTED.get(one.type, one.type)):
                shown = one.type.__name__ if type(one.type) is type else one.type
                raise UsageError(f"`env_args.{one.name}` is {value!r}. Give it as {shown}.")
        for name in POSITIVE:
            if (value := getattr(self, name)) is not None and not 0 < value < 2**31:
                raise UsageError(f"`env_args.{name}` is {value!r}. Give a positive number.")
        if not 0 <= (self.base_port or 0) + self.worker_index < 2**16:
            raise UsageError(f"`env_args.base_port` is {self.base_port}. Ports go up to 65535.")
        side_channels.environment_parameters(self.parameters, 0)

    @property
    def is_editor(self) -> bool:
        return not self.places

    def become(self, other: "UnityScene") -> None:
        """Takes the `CHANGEABLE` settings of `other`, for its next reset.

        Unity cannot forget a parameter, so a build that is to do without one starts anew.
        """
        if dropped := self.parameters.keys() - other.parameters.keys():
            if self.is_editor:
                raise UsageError(
                    f"The Editor cannot forget the parameter {min(dropped)}. Give it a value in "
                    "`env_args.parameters`."
                )
            self.close()
        for name in CHANGEABLE:
            setattr(self, name, getattr(other, name))
        self._unsent = True

    def reset(self, seed: int) -> Message:
        """Unity takes a seed only when it connects."""
        from rollout.envs.unity.messages import UnityMessage

        if self._connection is None:
            self._connect(seed)
        settings = b""
        if self._unsent:
            settings = side_channels.engine_settings(**{key: getattr(self, key) for key in ENGINE})
            settings += side_channels.environment_parameters(self.parameters, seed)
        self._unsent = False
        command = {"command": RESET, "side_channel": settings}
        return self._exchange(UnityMessage(unity_input={"rl_input": command}))

    def _connect(self, seed: int) -> None:
        from rollout.envs.unity.connection import Connection
        from rollout.envs.unity.messages import UnityMessage

        arguments = ["-nographics", "-batchmode"] if self.no_graphics else []
        if "-logfile" not in (str(one).lower() for one in self.arguments):
            arguments += ["-logFile", "-"]
        arguments += map(str, self.arguments)
        if self.is_editor:
            executable, port = None, self.base_port or EDITOR_PORT
        else:
            executable = find_executable(self.places)
            port = self.base_port + self.worker_index if self.base_port else 0
        self._connection = Connection(executable, arguments, port, self.timeout_s)
        self._disconnect = weakref.finalize(self, self._connection.close)
        self._new_message, self.brains, self._unsent = UnityMessage, {}, True
        self._connection.shake_hands(seed, self.num_areas)

    def step(self, actions: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Message:
        """By brain, `[N, C]` and `[N, K]` for the agents that have asked, in their order."""
        assert self._connection
        message, is_old = self._new_message(), self._connection.version < (1, 3)
        rl_input = message.unity_input.rl_input
        rl_input.SetInParent()
        for brain, (continuous, discrete) in actions.items():
            add = rl_input.agent_actions.add(key=brain).value.value.add
            for floats, choices in zip(continuous.tolist(), discrete.tolist(), strict=True):
                if is_old:
                    add(vector_actions_deprecated=floats + choices)
                else:
                    add(continuous_actions=floats, discrete_actions=choices)
        return self._exchange(message)

    def _exchange(self, message: Any) -> Message:
        assert self._connection
        output = self._connection.exchange(message)
        for parameters in output.rl_initialization_output.brain_parameters:
            self.brains[parameters.brain_name] = parameters
        step = output.rl_output
        # A map's entries come in any order, and that must not decide who gets which column.
        infos = dict(sorted((entry.key, entry.value.value) for entry in step.agent_infos))
        return Message(infos, list(side_channels.read_statistics(step.side_channel)))

    def close(self) -> None:
        if self._connection:
            self._connection = None
            self._disconnect()
