"""What a command settles before it makes a file, so that no work is lost."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from policies.errors import UsageError
from rollick.store import places
from rollick.store.object_store import Url, parse_url
from rollick.system import paths


def prepare(out: str, needs: Mapping[str, Sequence[str]], extra: str) -> Path | Url:
    """Checks and returns the path. `needs` maps each suffix to the modules of `extra` it needs."""
    path = parse_url(out) or paths.output(out)
    if (modules := needs.get(path.suffix.lower())) is None:
        raise UsageError(f"--out must end in {' or '.join(needs)}, and is {out}.")
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise UsageError(f"This needs {missing[0]}: install Rollick with its `{extra}` extra.")
    places.refuse_unwritable(path)
    return path
