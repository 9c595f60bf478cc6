"""Makes a set of environments and picks the adapter for their protocol."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from policies.spec import World
from rollout.single import SingleAgentEnvs
from rollout.teams import TeamEnvs
from rollout.ticks import Envs, MakeEnv, crashed


@contextmanager
def open_envs(name: str, make_env: MakeEnv, world: World, count: int) -> Iterator[Envs]:
    """Every environment is closed on the way out, even if another's `close` raises."""
    with ExitStack() as stack:
        envs = []
        try:
            for _ in range(count):
                envs.append(make_env())
                stack.callback(envs[-1].close)
        except Exception as error:
            raise crashed(name, error) from error
        yield (SingleAgentEnvs if world.kind == "single" else TeamEnvs)(name, world, envs)
