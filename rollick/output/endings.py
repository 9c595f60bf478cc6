"""The reasons for which a run ends, and the words for them."""

import traceback
from typing import Literal

from policies.errors import RunError, UsageError

Reason = Literal["steps", "stop_return", "callback"]

REASONS: dict[Reason, str] = {
    "steps": "it has done its `steps`",
    "stop_return": "the mean return reached `stop_return`",
    "callback": "the callback asked it to stop",
}
LONGEST_SUMMARY = 300


class CallbackExit(SystemExit):
    """A callback's `sys.exit`, which is the user's decision. A simulator's exit is a fault."""


def describe(error: BaseException) -> str:
    """One line about an exception. It says where `sys.exit` was called, which Python does not."""
    from rollick.config import credentials  # imports pydantic, which `--help` does without

    if isinstance(error, CallbackExit):
        return f"the callback called sys.exit({error.code!r})"
    if isinstance(error, SystemExit):
        frames = traceback.extract_tb(error.__traceback__)
        # The built-in `exit()` and `quit()` raise from a frozen module.
        place = [frame for frame in frames if not frame.filename.startswith("<frozen")][-1]
        return f"{place.filename}, line {place.lineno}, called sys.exit({error.code!r})"
    if isinstance(error, RunError | UsageError):
        text = str(error)
    else:
        text = "".join(traceback.format_exception_only(error))
    # Between the first line and the last there is usually a traceback.
    lines = credentials.hidden(text).strip().splitlines()
    return " ".join(dict.fromkeys(lines[:1] + lines[-1:]))[:LONGEST_SUMMARY].rstrip(".")


def exit_as_error(error: SystemExit) -> RunError:
    return RunError(
        f"{describe(error)}. Code that Rollick runs must not end the program: "
        "raise an exception instead."
    )
