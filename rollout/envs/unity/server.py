"""The gRPC server that Unity dials. Each of its calls brings a step, and waits for our answer.

`grpc.server` hands each call from thread to thread, which costs more than all the rest of our step.
So this drives the core beneath it, in the caller's thread. That module is private to grpcio.
"""

import time
from typing import Any

from grpc._cython import cygrpc

from policies.errors import UsageError
from rollout.envs.unity.messages import PACKAGE, UnityMessage

METHOD = f"/{PACKAGE}.UnityToExternalProto/Exchange".encode()
OK, CLOSING = 200, 400
LAST_ANSWER_S = 1.0
# Cameras soon exceed gRPC's usual limit, and two servers must not share a port.
OPTIONS = ("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)
NO_FLAGS = 0


class Server:
    """It listens on loopback only, and with `port` 0 on a free one.

    The core reports each thing that we have asked for as an event with our tag.
    """

    def __init__(self, port: int) -> None:
        self._events, self._server = cygrpc.CompletionQueue(), cygrpc.Server(OPTIONS, False)
        self._server.register_completion_queue(self._events)
        self.port: int = self._server.add_http2_port(f"127.0.0.1:{port}".encode())
        if not self.port:
            raise UsageError(
                f"Port {port} is in use, so Unity cannot connect there. End the trainer that has "
                "it, or change `env_args.base_port`. Without that, a build gets a free port."
            )
        self._server.start()
        self._call: Any = None  # the one that we are reading, or have yet to answer
        self._await_call()

    def _await_call(self) -> None:
        self._server.request_call(self._events, self._events, "call")

    def receive(self, timeout_s: float) -> Any:
        """The next UnityMessage, or None if there is none in time."""
        while event := self._next_event(timeout_s):
            if event.tag == "call":
                self._call = event.call
                if event.call_details.method == METHOD:
                    self._call.start_server_batch(
                        [cygrpc.ReceiveMessageOperation(NO_FLAGS)], "read"
                    )
                else:
                    self._end_call(cygrpc.StatusCode.unimplemented)
            elif event.tag == "read":
                if (data := event.batch_operations[0].message()) is not None:
                    return UnityMessage.FromString(data)
                self._end_call(cygrpc.StatusCode.cancelled)  # the caller has gone
        return None

    def _next_event(self, timeout_s: float) -> Any:
        event = self._events.poll(time.time() + timeout_s)
        return None if event.completion_type == cygrpc.CompletionType.queue_timeout else event

    def answer(self, message: Any, status: int = OK) -> None:
        message.header.status = status
        sending = cygrpc.SendMessageOperation(message.SerializeToString(), NO_FLAGS)
        self._end_call(cygrpc.StatusCode.ok, sending)

    def _end_call(self, code: int, *sending: Any) -> None:
        operations = [
            cygrpc.SendInitialMetadataOperation(None, NO_FLAGS),
            *sending,
            cygrpc.SendStatusFromServerOperation(None, code, b"", NO_FLAGS),
            cygrpc.ReceiveCloseOnServerOperation(NO_FLAGS),
        ]
        call, self._call = self._call, None
        call.start_server_batch(operations, "sent")
        self._await_call()

    def close(self) -> None:
        """Unity takes any other status than OK as the command to quit."""
        if self._call:
            self.answer(UnityMessage(), CLOSING)
        self._server.shutdown(self._events, "closed")
        if not self._has_closed():
            self._server.cancel_all_calls()
            self._has_closed()

    def _has_closed(self) -> bool:
        """No event is kept, as the server waits for the call that one may hold."""
        while (tag := getattr(self._next_event(LAST_ANSWER_S), "tag", None)) not in (
            "closed",
            None,
        ):
            pass
        return tag is not None
