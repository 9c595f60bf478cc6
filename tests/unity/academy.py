"""The part of a Unity build that talks to a trainer, on the message classes of mlagents-envs.

It follows Unity's C# side: an agent keeps its id from one episode to the next, a brain's parameters
come with its first step, each step lists all brains, and a frame in which nobody asks or ends sends
nothing.
"""

import io
import itertools
import json
import os
import random
import struct
import sys
import uuid

import grpc
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.observation_pb2 import GOAL_SIGNAL, PNG, ObservationProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
AVERAGE, MOST_RECENT, SUM = 0, 1, 2


def floats(values, shape=None, properties=(1,), **more):
    observation = ObservationProto(
        shape=shape or [len(values)], dimension_properties=properties, **more
    )
    observation.float_data.data.extend(values)
    return observation


def goal(values):
    return floats(values, observation_type=GOAL_SIGNAL)


def buffer(items, most, size):
    values = [value for item in items for value in item]
    return floats(values + [0.0] * (most * size - len(values)), [most, size], (4, 1))


def camera(pictures, mapping, channels_last=False):
    """`pictures` are RGB images of Pillow's."""
    files, (width, height), channels = io.BytesIO(), pictures[0].size, max(mapping) + 1
    for picture in pictures:
        picture.save(files, "PNG")
    return ObservationProto(
        shape=[height, width, channels] if channels_last else [channels, height, width],
        dimension_properties=[2, 2, 1] if channels_last else [1, 2, 2],
        compression_type=PNG,
        compressed_data=files.getvalue(),
        compressed_channel_mapping=mapping,
    )


class Agent:
    """`continuous` and `discrete` are its latest action."""

    ids = itertools.count()

    def __init__(self, academy, behaviour, continuous=0, branches=(), team=0, group=0):
        self.academy, self.brain, self.group = academy, f"{behaviour}?team={team}", group
        self.id, self.reward, self.group_reward = next(self.ids), 0.0, 0.0
        self.continuous, self.discrete, self.branches, self.forbidden = [], [], branches, ()
        parameters = BrainParametersProto(brain_name=self.brain, is_training=True)
        parameters.action_spec.num_continuous_actions = self.continuous_size = continuous
        parameters.action_spec.num_discrete_actions = len(branches)
        parameters.action_spec.discrete_branch_sizes.extend(branches)
        academy.brains.setdefault(self.brain, parameters)

    def ask(self, *observations, forbidden=()):
        self.forbidden = forbidden
        self._send(observations, action_mask=forbidden)
        self.academy.asking.setdefault(self.brain, []).append(self)

    def end(self, *observations, interrupted=False):
        self._send(observations, done=True, max_step_reached=interrupted)

    def _send(self, observations, **fields):
        self.academy.message.unity_output.rl_output.agentInfos[self.brain].value.add(
            id=self.id,
            reward=self.reward,
            group_id=self.group,
            group_reward=self.group_reward,
            observations=observations,
            **fields,
        )
        self.reward = self.group_reward = 0.0

    def take(self, action):
        self.continuous, self.discrete = action.continuous_actions, action.discrete_actions
        assert len(self.continuous) == self.continuous_size, "the wrong number of actions"
        assert all(-1 <= value <= 1 for value in self.continuous), "an action is out of bounds"
        start = 0
        for choice, size in zip(self.discrete, self.branches, strict=True):
            assert 0 <= choice < size, "no such choice"
            assert not (self.forbidden and self.forbidden[start + choice]), "a forbidden action"
            start += size


class Academy:
    """What it is told goes to the file `report`, as lines of JSON."""

    def __init__(self, port, report, version):
        self._report, self._sent, self._samplers = report, set(), {}
        self.brains, self.asking, self.message = {}, {}, UnityMessageProto()
        redial = [
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
        ]
        self._stub = UnityToExternalProtoStub(grpc.insecure_channel(f"localhost:{port}", redial))
        ours = self.message.unity_output.rl_initialization_output
        ours.name, ours.communication_version, ours.package_version = "Stand-in", version, "3.0.0"
        for field in ours.capabilities.DESCRIPTOR.fields:
            setattr(ours.capabilities, field.name, True)
        theirs = self._call(wait_for_ready=True).rl_initialization_input
        assert theirs.communication_version == "1.5.0" and theirs.capabilities.hybridActions
        self.random, self.num_areas = random.Random(theirs.seed), max(theirs.num_areas, 1)
        self.report(pid=os.getpid(), seed=theirs.seed, arguments=sys.argv[1:])
        self._read_side_channels(self._call().rl_input.side_channel)

    def report(self, **facts):
        if self._report:
            with open(self._report, "a") as file:
                file.write(json.dumps(facts) + "\n")

    def parameter(self, name, default):
        return self._samplers[name]() if name in self._samplers else default

    def record(self, name, value, aggregation=AVERAGE):
        body = struct.pack("<i", len(name)) + name.encode() + struct.pack("<fi", value, aggregation)
        self.send_on(STATISTICS, body)

    def send_on(self, channel, body):
        framed = channel.bytes_le + struct.pack("<i", len(body)) + body
        self.message.unity_output.rl_output.side_channel += framed

    def decide(self):
        """Ends a frame, and says whether the trainer has asked for a reset."""
        output = self.message.unity_output
        if not output.rl_output.agentInfos:
            return False
        for brain in output.rl_output.agentInfos.keys() - self._sent:
            output.rl_initialization_output.brain_parameters.append(self.brains[brain])
            self._sent.add(brain)
        for brain in self.brains:
            output.rl_output.agentInfos.get_or_create(brain)
        answer, asking, self.asking = self._call().rl_input, self.asking, {}
        self._read_side_channels(answer.side_channel)
        if answer.command == RESET:
            return True
        for brain, agents in asking.items():
            for agent, action in zip(agents, answer.agent_actions[brain].value, strict=True):
                agent.take(action)
        return False

    def leave(self):
        """As the Editor does when Play mode ends."""
        self._stub.Exchange(UnityMessageProto(header={"status": 400}))

    def _call(self, **how):
        message, self.message = self.message, UnityMessageProto()
        message.header.status = 200
        answer = self._stub.Exchange(message, **how)
        if answer.header.status != 200:
            self.report(quit=os.getpid())
            sys.exit()
        return answer.unity_input

    def _read_side_channels(self, data):
        while data:
            channel, (size,) = uuid.UUID(bytes_le=data[:16]), struct.unpack_from("<i", data, 16)
            body, data = data[20 : 20 + size], data[20 + size :]
            if channel == ENGINE:
                layout = ["<iii", "<ii", "<if", "<ii", "<ii"][body[0]]
                self.report(engine=struct.unpack(layout, body))
            elif channel == PARAMETERS:
                (length,) = struct.unpack_from("<i", body)
                self._samplers[body[4 : 4 + length].decode()] = _sampler(body[4 + length :])


def _sampler(body):
    if body[0] == 0:
        return lambda: struct.unpack("<if", body)[1]
    _, seed, kind = struct.unpack_from("<iii", body)
    rng, numbers = random.Random(seed), body[16:] if kind == 2 else body[12:]
    pairs = list(struct.iter_unpack("<ff", numbers))
    if kind == 1:
        return lambda: rng.gauss(*pairs[0])
    return lambda: rng.uniform(*rng.choice(pairs))
