"""What a score was earned on. Scores are compared only where their tasks are equal.

A task is told by a run's stored settings, and by the contents of what those name.
"""

import ast
import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rollick.code import shipping, stored_code, user_code
from rollick.config import credentials
from rollick.loading import env_roles
from rollick.loading.env_settings import short_name, task_of
from rollick.loading.environments import EnvSource
from rollick.store.checkpoints import Checkpoint
from rollout.scripts import RANDOM, Script

Values = Mapping[str, Any]


def trained_task(settings: Values, *reached: int) -> str:
    """In self-play the opponents change all the time, which this does not tell."""
    sides = _names(settings.get("opponents")), settings.get("teams"), settings.get("self_play")
    return repr([task_of(env_roles.trained(settings, *reached)), sides])


def evaluated_task(settings: Values) -> str:
    section = settings["eval"]
    opponents = section["opponents"] or settings.get("opponents")
    if settings.get("self_play"):
        opponents = opponents or [RANDOM.name]
    sides = _names(opponents), settings.get("teams")
    return repr([env_roles.evaluated_task(settings), section["longest"], sides])


def _names(opponents: Sequence[str | None] | None) -> list[str | None]:
    """A script is the same wherever its file lies."""
    return [short_name(one) if one and ".py:" in one else one for one in opponents or ()]


def contents(
    source: EnvSource, env_files: Sequence[str], opponents: Sequence[Script | Checkpoint]
) -> int:
    """A checksum of the user's code and data that a task is made of, of the numbers that it takes
    from environment variables, and of opponents' weights.
    """
    maker = getattr(source.target, "entry_point", source.target)
    callables = [maker, *(wrap.args[0] for wrap in source.wrappers)]
    callables += [one.policy for one in opponents if isinstance(one, Script) and one.policy]
    checksum = 0
    for text in _code_of(callables):
        checksum = zlib.crc32(text, checksum)
    for file in sorted(shipping.data_files(env_files)[1]):
        checksum = zlib.crc32(file.read_bytes(), checksum)
    for number in credentials.numbers_read([source.args, source.wrappers]):
        checksum = zlib.crc32(repr(number).encode(), checksum)
    for opponent in opponents:
        if isinstance(opponent, Checkpoint):
            for array in opponent.learner["model"].values():
                checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


def _code_of(callables: Iterable[Any]) -> Iterator[bytes]:
    """Without comments and layout. The running script is left out, as it also holds the run."""
    modules = (user_code.module_of(user_code.loaded(one)) for one in callables)
    names = {one.__name__ for one in modules if one and user_code.is_users(one)} - {"__main__"}
    texts = (text for _, text in stored_code.collect(names).modules.values())
    yield from sorted(map(_without_layout, texts))


@functools.cache
def _without_layout(text: bytes) -> bytes:
    return ast.unparse(ast.parse(text)).encode()
