"""Runs the application alone, under uvicorn."""

import gc
import logging
import socket

import uvicorn

from policies.errors import UsageError
from rollick.serving.access import is_loopback
from rollick.serving.options import Options, read_token

GRACE_S = 10
# Longer than a load balancer's usual minute, so that it never reuses a connection as it closes.
KEEP_ALIVE_S = 75

log = logging.getLogger("rollick")


def serve(options: Options, host: str, port: int) -> None:
    """Until a signal comes. The requests that have begun by then are answered."""
    token = read_token(None if is_loopback(host) else f"Serving on {host or 'every address'}")
    with _bound(host, port) as listener:
        import torch

        from rollick.serving.app import make_app
        from rollick.serving.service import Service

        service = Service(options)
        torch.set_num_threads(service.source.player.threads)  # or each decision would, twice
        config = uvicorn.Config(
            make_app(service, token),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            lifespan="on",
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=GRACE_S,
        )
        listener.listen()
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        logged = f"Logging to {service.log.folder}" if service.log else "Nothing is logged"
        log.info("Serving %s on %s. %s.", service.source.player.version, address, logged)
        if service.source.player.remembers:
            log.info("An episode's memory is kept for %g s without a decision.", options.memory_s)
        gc.freeze()  # a full collection would go through all of torch, and stall a request
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so nobody connects before the policy is there."""
    # asyncio turns off Nagle's delay only where the protocol is named.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --port or --host."
        ) from None
    return listener
