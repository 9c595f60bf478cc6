"""The service as a Ray Serve application: `serve run rollick.serving.ray_serve:application`."""

from typing import Any

from pydantic import Field
from ray import serve

from policies.errors import UsageError
from rollick.serving.options import Options, read_token

ONE_REPLICA = (
    "This policy has memory, and an episode's requests may reach any replica. Serve it with one."
)


class Arguments(Options):
    """Every replica opens the paths itself, so they are absolute and on a disk that all share."""

    replicas: int = Field(1, ge=1)


class Replica:
    def __init__(self, options: Options) -> None:
        self._options = options

    def __serve_build_asgi_app__(self) -> Any:
        """Ray Serve decides where its proxies listen, so there is always a token."""
        from rollick.serving.app import make_app  # imports torch
        from rollick.serving.service import Service

        token = read_token("Each replica")
        context = serve.get_replica_context()
        service = Service(self._options, context.replica_id.unique_id)
        # Each replica checks as it starts, so a second one cannot be added later either.
        may_be_several = context.world_size != 1 or context._deployment_config.autoscaling_config
        if service.source.player.remembers and may_be_several:
            raise UsageError(ONE_REPLICA)
        return make_app(service, token)


def application(arguments: Arguments) -> Any:
    if arguments.seed is not None:
        raise UsageError("With a `seed`, all replicas would draw the same numbers. Leave it out.")
    options = Options(**arguments.model_dump(exclude={"replicas"}))
    deployment = serve.deployment(name="rollick", num_replicas=arguments.replicas)
    return deployment(serve.ingress()(Replica)).bind(options)
