"""The gRPC server that Unity dials. Each of its calls brings a step, and waits for our answer."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from policies.errors import UsageError
from rollout.envs.unity.messages import PACKAGE, UnityMessage

OK, CLOSING = 200, 400
LAST_ANSWER_S = 1.0
# Cameras soon exceed gRPC's usual limit, and two servers must not share a port.
OPTIONS = ("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)


class Server:
    """It listens on loopback only, and with `port` 0 on a free one."""

    def __init__(self, port: int) -> None:
        self._calls, self._answers = SimpleQueue[bytes](), SimpleQueue[bytes]()
        self._thread = _DaemonThread()
        methods = {"Exchange": grpc.unary_unary_rpc_method_handler(self._exchange)}
        service = grpc.method_handlers_generic_handler(f"{PACKAGE}.UnityToExternalProto", methods)
        self._server = grpc.server(self._thread, handlers=[service], options=OPTIONS)
        try:
            self.port: int = self._server.add_insecure_port(f"127.0.0.1:{port}")
        except RuntimeError:
            self._thread.stop()
            raise UsageError(
                f"Port {port} is in use, so Unity cannot connect there. End the trainer that has "
                "it, or change `env_args.base_port`. Without that, a build gets a free port."
            ) from None
        self._server.start()

    def _exchange(self, call: bytes, _context: Any) -> bytes:
        self._calls.put(call)
        return self._answers.get()

    def receive(self, timeout_s: float) -> Any:
        """The next UnityMessage, or None if there is none in time."""
        try:
            return UnityMessage.FromString(self._calls.get(timeout=timeout_s))
        except Empty:
            return None

    def answer(self, message: Any) -> None:
        message.header.status = OK
        self._answers.put(message.SerializeToString())

    def close(self) -> None:
        """Unity takes any other status than OK as the command to quit."""
        self._answers.put(UnityMessage(header={"status": CLOSING}).SerializeToString())
        self._server.stop(LAST_ANSWER_S).wait()
        self._thread.stop()


class _DaemonThread:
    """An executor. At its exit, Python would wait for a ThreadPoolExecutor's unanswered call."""

    def __init__(self) -> None:
        self._jobs = SimpleQueue[Any]()
        threading.Thread(target=self._work, daemon=True, name="unity").start()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        self._jobs.put((future := Future[Any](), function, args))
        return future

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for future, function, args in iter(self._jobs.get, None):
            future.set_result(function(*args))
