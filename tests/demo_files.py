"""Writes `.demo` files as Unity's Demonstration Recorder does."""

import numpy as np

from rollout.envs.unity import messages


def delimited(message):
    content = message.SerializeToString()
    size, prefix = len(content), b""
    while size >= 0x80:
        prefix, size = prefix + bytes([size & 0x7F | 0x80]), size >> 7
    return prefix + bytes([size]) + content


def sensor(values, **fields):
    array = np.asarray(values, "<f4")
    return {"shape": array.shape, "float_data": {"data": array.tobytes()}, **fields}


def record(observations, action, **info):
    """`action` and the `reward` are those that led to the `observations`."""
    seen = [one if isinstance(one, dict) else sensor(one) for one in observations]
    return messages.AgentInfoActionPair(
        agent_info={"observations": seen, **info}, action_info=action
    )


def write_demo(path, records, behaviour="Walker", steps=None, **parameters):
    """Unity ends a file with a copy of its metadata."""
    count = len(records) if steps is None else steps
    metadata = messages.DemonstrationMeta(api_version=1, demonstration_name="A", number_steps=count)
    brain = messages.BrainParameters(brain_name=f"{behaviour}?team=0", **parameters)
    body = b"".join(map(delimited, [brain, *records]))
    path.write_bytes(delimited(metadata).ljust(33, b"\0") + body + metadata.SerializeToString())
    return str(path)
