"""Reads a behaviour's messages: its spaces as a Spec, and its observations and masks as arrays.

The observation is a Dict with Unity's own names and shapes: `obs_0`, `obs_1` and so on. The action
is a Dict of `continuous`, from -1 to 1, and `discrete`, or of the one that the behaviour has.
"""

import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from policies.errors import UsageError
from policies.parts import BadValue, Part, all_true
from policies.roles import Reading, Roles
from policies.spaces import PLAIN, SMALLEST_IMAGE, read_spec
from policies.spec import Spec

# The properties of an observation's dimensions.
PLAIN_DIMENSION, VARIABLE_SIZE = 1, 4
CONTINUOUS_SPACE = 1
PNG_END = b"IEND\xaeB`\x82"


def behaviour_and_team(brain_name: str) -> tuple[str, int]:
    name, _, team = brain_name.partition("?team=")
    return name, int(team or 0)


def unity_inputs(spec: Spec) -> list[Part]:
    """The parts in Unity's order, so that entry `i` is `obs_i`. Empty for any other environment.

    `part.shape` is the shape that Unity gives, and `part.arrange` makes our stored form of it. An
    image has its channels first, unless it is `channels_last`, as before ML-Agents 3. A part of
    dtype uint8 came as PNG, and holds 255 times Unity's floats. A list of varying length is a set,
    whose padding is rows of zeros. A goal is an input like any other.
    """
    by_path = {part.path: part for part in spec.parts}
    paths = [(f"obs_{index}",) for index in range(len(by_path))]
    return [by_path[path] for path in paths] if by_path.keys() == set(paths) else []


def read_behaviour(parameters: Any, info: Any, roles: Roles = PLAIN) -> Spec:
    """From BrainParameters and one agent's AgentInfo. It is pooled, with one column."""
    name, _ = behaviour_and_team(parameters.brain_name)
    if not info.observations:
        raise UsageError(f"The behaviour {name} has no observations. Give its agents a sensor.")
    boxes: dict[str, spaces.Space[Any]] = {}
    readings, lists = dict[str, Reading](), dict[str, str | None]()
    for index, observation in enumerate(info.observations):
        key, shape = f"obs_{index}", tuple(observation.shape)
        boxes[key] = spaces.Box(-np.inf, np.inf, shape, np.float32)
        if not math.prod(shape):
            raise UsageError(f"The sensor {observation.name!r} of {name} is empty. Remove it.")
        if len(shape) == 2 and observation.dimension_properties[:1] == [VARIABLE_SIZE]:
            lists[key] = None
        elif len(shape) == 3:
            readings[key] = _reading(observation, key, roles)
            is_bytes = observation.compression_type and readings[key] != "table"
            boxes[key] = (
                spaces.Box(0, 255, shape, np.uint8) if is_bytes else spaces.Box(0, 1, shape)
            )
    if not isinstance(roles.images, tuple):
        roles = dataclasses.replace(roles, images=readings, sets=lists | dict(roles.sets))
    spec = read_spec((f"{name}_0",), spaces.Dict(boxes), _action_space(parameters), "info", roles)
    return dataclasses.replace(spec, pooled=True)


def _reading(observation: Any, key: str, roles: Roles) -> Reading:
    """Unity says where the channels are. The settings can only ask for a table."""
    shape, properties = observation.shape, observation.dimension_properties
    if PLAIN_DIMENSION in properties:
        is_last = properties[0] != PLAIN_DIMENSION
    else:
        is_last = shape[2] < shape[0]
    asked = roles.images.get(key) if isinstance(roles.images, Mapping) else roles.images
    if asked == "table" or min(shape[:2] if is_last else shape[1:]) < SMALLEST_IMAGE:
        return "table"
    return "channels_last" if is_last else "channels_first"


def _action_space(parameters: Any) -> spaces.Dict:
    continuous = parameters.action_spec.num_continuous_actions
    branches = list(parameters.action_spec.discrete_branch_sizes)
    if not continuous and not branches:  # as before version 1.3 of the protocol
        branches = list(parameters.vector_action_size_deprecated)
        if parameters.vector_action_space_type_deprecated == CONTINUOUS_SPACE:
            continuous, branches = sum(branches), []
    actions: dict[str, spaces.Space[Any]] = {}
    if continuous:
        actions["continuous"] = spaces.Box(-1, 1, (continuous,), np.float32)
    if branches:
        actions["discrete"] = spaces.MultiDiscrete(branches)
    if not actions:
        raise UsageError(
            f"The behaviour {parameters.brain_name} has no actions. Give it some, or set its "
            "Behavior Type to Heuristic Only."
        )
    return spaces.Dict(actions)


def read_observations(parts: Sequence[Part], infos: Sequence[Any]) -> dict[str, np.ndarray]:
    """`N` AgentInfos as `[N, *stored_shape]` by part. `parts` are the `unity_inputs`."""
    sensors = [info.observations for info in infos]
    for agent, own in enumerate(sensors):
        if len(own) != len(parts):
            raise BadValue(agent, f"there are {len(own)} observations, and not {len(parts)}")
    return {
        part.name: part.arrange(_read_part(part, [own[index] for own in sensors]))
        for index, part in enumerate(parts)
    }


def _read_part(part: Part, observations: list[Any]) -> np.ndarray:
    if len(part.shape) == 3 and observations[0].compression_type:
        pixels = np.stack([_read_pngs(part, *one) for one in enumerate(observations)])
        return pixels if part.dtype == "uint8" else pixels.astype(np.float32) / 255
    chunks, size = [one.float_data.data for one in observations], math.prod(part.shape)
    for agent, chunk in enumerate(chunks):
        if len(chunk) != 4 * size:
            raise BadValue(agent, f"{part.name} has {len(chunk) // 4} numbers, and not {size}")
    values = np.frombuffer(bytearray().join(chunks), "<f4").reshape(len(chunks), *part.shape)
    if not all_true(finite := np.isfinite(values)):
        raise BadValue(int(np.argwhere(~finite)[0, 0]), f"{part.name} holds NaN or infinity")
    return np.rint(255 * values.clip(0, 1)).astype(np.uint8) if part.dtype == "uint8" else values


def _read_pngs(part: Part, agent: int, observation: Any) -> np.ndarray:
    """Each PNG has three channels. Those that the mapping sends to one place are averaged."""
    from PIL import Image

    files = observation.compressed_data.split(PNG_END)
    try:
        images = [Image.open(io.BytesIO(file + PNG_END)) for file in files if file]
        planes = np.concatenate([np.atleast_3d(np.asarray(image)) for image in images], axis=2)
    except (OSError, ValueError) as error:
        raise BadValue(agent, f"{part.name} is not a series of PNG files: {error}") from None
    is_last = part.channels_last if part.kind == "image" else planes.shape[:2] == part.shape[:2]
    channels = part.shape[2 if is_last else 0]
    mapping = list(observation.compressed_channel_mapping)
    if not mapping:
        mapping = [0] * min(planes.shape[2], 3) if channels == 1 else list(range(channels))
    sources = [[at for at, to in enumerate(mapping) if to == place] for place in range(channels)]
    sides = part.shape[:2] if is_last else part.shape[1:]
    if planes.shape[:2] != sides or len(mapping) > planes.shape[2] or not all(sources):
        raise BadValue(
            agent,
            f"{part.name} has PNG files of shape {planes.shape} and the channel mapping {mapping}, "
            f"which do not make its shape {part.shape}",
        )
    if all(len(source) == 1 for source in sources):
        pixels = planes[:, :, [source[0] for source in sources]]
    else:
        means = [planes[:, :, source].mean(2) for source in sources]
        pixels = np.rint(np.stack(means, axis=2)).astype(np.uint8)
    return pixels if is_last else np.moveaxis(pixels, 2, 0)


def read_masks(spec: Spec, infos: Sequence[Any]) -> np.ndarray:
    """Bool `[N, M]`, true where a choice is legal. An agent that sends no mask may do anything."""
    choices = sum(spec.branches)
    forbidden = [info.action_mask or bytes(choices) for info in infos]
    for agent, mask in enumerate(forbidden):
        if len(mask) != choices:
            raise BadValue(agent, f"the action mask has {len(mask)} entries, and not {choices}")
    return np.frombuffer(b"".join(forbidden), np.uint8).reshape(len(infos), choices) == 0
