"""The messages of ML-Agents' protocol and of its `.demo` files, built from their field numbers.

Only the fields that Rollick reads or writes are listed. Enums are read as integers. Packed floats
and flags have the layout of an array, so the long ones are read as bytes, for `np.frombuffer`.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "communicator_objects"
# For each message, its fields' numbers and types. A list stands for a repeated field. A map is a
# repeated message of `key` and `value`.
FIELDS: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Header": {"status": (1, "int32"), "message": (2, "string")},
    "Capabilities": {
        "base": (1, "bool"),
        "concatenated_pngs": (2, "bool"),
        "compressed_channel_mapping": (3, "bool"),
        "hybrid_actions": (4, "bool"),
        "variable_length_observations": (6, "bool"),
        "multi_agent_groups": (7, "bool"),
    },
    "ActionSpec": {
        "num_continuous_actions": (1, "int32"),
        "num_discrete_actions": (2, "int32"),
        "discrete_branch_sizes": (3, ["int32"]),
    },
    "BrainParameters": {
        "vector_action_size_deprecated": (3, ["int32"]),
        "vector_action_space_type_deprecated": (6, "int32"),
        "brain_name": (7, "string"),
        "action_spec": (9, "ActionSpec"),
    },
    "FloatData": {"data": (1, "bytes")},  # little-endian float32
    "Observation": {
        "shape": (1, ["int32"]),
        "compression_type": (2, "int32"),
        "compressed_data": (3, "bytes"),
        "float_data": (4, "FloatData"),
        "compressed_channel_mapping": (5, ["int32"]),
        "dimension_properties": (6, ["int32"]),
        "observation_type": (7, "int32"),
        "name": (8, "string"),
    },
    "AgentInfo": {
        "reward": (7, "float"),
        "done": (8, "bool"),
        "max_step_reached": (9, "bool"),
        "id": (10, "int32"),
        "action_mask": (11, "bytes"),  # a byte for each choice, 1 where it is forbidden
        "observations": (13, ["Observation"]),
        "group_id": (14, "int32"),
        "group_reward": (15, "float"),
    },
    "AgentAction": {
        "vector_actions_deprecated": (1, ["float"]),
        "continuous_actions": (6, ["float"]),
        "discrete_actions": (7, ["int32"]),
    },
    "AgentInfos": {"value": (1, ["AgentInfo"])},
    "AgentInfosEntry": {"key": (1, "string"), "value": (2, "AgentInfos")},
    "AgentActions": {"value": (1, ["AgentAction"])},
    "AgentActionsEntry": {"key": (1, "string"), "value": (2, "AgentActions")},
    "RLOutput": {"agent_infos": (2, ["AgentInfosEntry"]), "side_channel": (3, "bytes")},
    "RLInput": {
        "agent_actions": (1, ["AgentActionsEntry"]),
        "command": (4, "int32"),
        "side_channel": (5, "bytes"),
    },
    "InitializationOutput": {
        "communication_version": (2, "string"),
        "brain_parameters": (5, ["BrainParameters"]),
        "package_version": (7, "string"),
    },
    "InitializationInput": {
        "seed": (1, "int32"),
        "communication_version": (2, "string"),
        "package_version": (3, "string"),
        "capabilities": (4, "Capabilities"),
        "num_areas": (5, "int32"),
    },
    "UnityOutput": {
        "rl_output": (1, "RLOutput"),
        "rl_initialization_output": (2, "InitializationOutput"),
    },
    "UnityInput": {
        "rl_input": (1, "RLInput"),
        "rl_initialization_input": (2, "InitializationInput"),
    },
    "UnityMessage": {
        "header": (1, "Header"),
        "unity_output": (2, "UnityOutput"),
        "unity_input": (3, "UnityInput"),
    },
    "DemonstrationMeta": {
        "api_version": (1, "int32"),
        "demonstration_name": (2, "string"),
        "number_steps": (3, "int32"),
        "number_episodes": (4, "int32"),
        "mean_reward": (5, "float"),
    },
    "AgentInfoActionPair": {"agent_info": (1, "AgentInfo"), "action_info": (2, "AgentAction")},
}


def _descriptors() -> Any:
    """A pool of its own, so that mlagents-envs may be imported beside it."""
    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", package=PACKAGE, syntax="proto3")
    for message_name, fields in FIELDS.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if isinstance(kind, list) else field.LABEL_OPTIONAL
            type_name = kind[0] if isinstance(kind, list) else kind
            if type_name in FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{PACKAGE}.{type_name}"
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _descriptors()


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{PACKAGE}.{name}"))


UnityMessage = _message_class("UnityMessage")
BrainParameters = _message_class("BrainParameters")
AgentInfo = _message_class("AgentInfo")
DemonstrationMeta = _message_class("DemonstrationMeta")
AgentInfoActionPair = _message_class("AgentInfoActionPair")
