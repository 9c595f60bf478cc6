"""Calls a function in a new process, which then ends. No Ray is started for it."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import cloudpickle

from policies.errors import RunError, UsageError
from rollick.code import shipping

Result = TypeVar("Result")


def call_apart(function: Callable[[], Result], what: str) -> Result:
    """`multiprocessing` would run the user's script again, which has no guard against that."""
    with tempfile.TemporaryDirectory() as folder:
        call, result = Path(folder, "call"), Path(folder, "result")
        call.write_bytes(pickle.dumps((shipping.bundle(()), cloudpickle.dumps(function))))
        ended = subprocess.run([sys.executable, "-P", "-m", __name__, folder])
        if not result.exists():
            raise RunError(f"The process that {what} ended with status {ended.returncode}.")
        returned: Result | Exception = pickle.loads(result.read_bytes())
    if isinstance(returned, Exception):
        raise returned
    return returned


def _serve(folder: Path) -> None:
    bundle, packed = pickle.loads((folder / "call").read_bytes())
    shipping.unbundle(bundle, folder)
    try:
        returned = cloudpickle.loads(packed)()
    except (RunError, UsageError) as error:
        returned = error
    (folder / "result").write_bytes(pickle.dumps(returned))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
