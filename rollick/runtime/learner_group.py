"""Connects the learner actors through `torch.distributed`. This runs in their processes."""

import ipaddress
import os
import socket
import uuid
from datetime import timedelta
from typing import Any

import psutil
import ray

from policies.errors import UsageError
from rollick.runtime.cluster import OWN_RAY
from rollick.runtime.placement import session_folder
from rollick.system.process import starting_patient_threads

INTERFACE_VARIABLES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
# A file's path, or a host and a port.
Address = str | tuple[str, int]


class Rendezvous:
    """In local mode the learners meet in a file, as torch's TCP store would ask a name server."""

    def __init__(self) -> None:
        self._host = ray.util.get_node_ip_address()
        self._listening: dict[str, Any] = {}

    def listen(self) -> Address:
        """For the first learner. Left to itself, torch would listen on every interface."""
        if OWN_RAY in os.environ:
            return str(session_folder() / f"rollick-learners-{uuid.uuid4().hex}")
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        listener = socket.create_server((self._host, 0), family=family)
        port = listener.getsockname()[1]
        self._listening = {"master_listen_fd": listener.detach()}
        return self._host, port

    def join(self, address: Address, rank: int, size: int, device: Any, timeout_s: float) -> None:
        import torch

        from policies.data_parallel import PeerLost

        _use_interface_of(self._host)
        distributed: Any = torch.distributed
        timeout, backend = timedelta(seconds=timeout_s), "nccl" if device.type == "cuda" else "gloo"
        if not distributed.is_available() or not distributed.is_backend_available(backend):
            raise UsageError(f"This build of torch has no {backend}. Set `learners` to 1.")
        try:
            if isinstance(address, str):
                store = distributed.FileStore(address, size)
            else:
                store = distributed.TCPStore(*address, size, rank == 0, timeout, **self._listening)
            with starting_patient_threads():
                distributed.init_process_group(
                    backend, store=store, rank=rank, world_size=size, timeout=timeout
                )
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise PeerLost(
                "The learners could not connect. Their nodes must reach one another on any TCP "
                f"port. torch says: {reason}"
            ) from None


def _use_interface_of(host: str) -> None:
    """Left to itself, Gloo takes whatever the machine's name resolves to."""
    loopback = ipaddress.ip_address(host).is_loopback
    for name, addresses in psutil.net_if_addrs().items():
        if ("127.0.0.1" if loopback else host) in (one.address for one in addresses):
            for variable in INTERFACE_VARIABLES:
                if loopback or variable not in os.environ:
                    os.environ[variable] = name
