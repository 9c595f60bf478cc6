"""The command `rollick serve`. It imports nothing heavy until it runs."""

import importlib.util
from typing import Any

import click

from policies.errors import UsageError


def _number(name: str, text: str, kind: type = float) -> Any:
    return click.option(f"--{name}", type=kind, metavar="N", help=text)


@click.command()
@click.argument("run", metavar="POLICY")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", help="Any but loopback needs ROLLICK_SERVE_TOKEN.")
@click.option("--log", metavar="DIR", help="Where to log decisions and rewards, to learn from.")
@_number("explore", "The share of decisions that take a random legal action.")
@click.option("--fallback", metavar="SCRIPT", help="Answers what is unlike training's inputs.")
@_number("far", "The standard deviations from training's mean where that begins: 10.")
@click.option("--data", metavar="FILE", help="For a script, data that has its spaces.")
@_number("memory-s", "The seconds for which an idle episode's memory is kept: 3600.")
@_number("max-episodes", "The most episodes whose memory is kept: 100000.", int)
@_number("reload-s", "The seconds between looks for a newer checkpoint: 2. With 0, never.")
@_number("seed", "Makes the random choices repeat.", int)
def serve(host: str, port: int, **options: Any) -> None:
    """Answer HTTP requests with a policy, and log its decisions.

    POLICY is a run folder, a checkpoint, or a script as path/to/file.py:policy.
    A script takes its spaces from --env or --data.
    """
    for module in ("prometheus_client", "starlette", "uvicorn"):
        if not importlib.util.find_spec(module):
            raise UsageError(f"`serve` needs {module}. Install Rollick's `serve` extra.")
    from rollick.serving import server
    from rollick.serving.options import checked

    server.serve(checked(**options), host, port)
