"""What a service is told, by the command or by Ray Serve."""

import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from policies.errors import UsageError

TOKEN = "ROLLICK_SERVE_TOKEN"
SHORTEST_TOKEN = 16


class Options(BaseModel):
    """docs/serving.md says what each means."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    run: str
    log: str | None = None
    explore: float = Field(0.0, ge=0, le=1)
    fallback: str | None = None
    far: float = Field(10.0, gt=0)
    greedy: bool | None = None
    best: bool = False
    trust: bool = False
    env: str | None = None
    settings: dict[str, Any] = {}
    data: str | None = None
    memory_s: float = Field(3600.0, gt=0)
    max_episodes: int = Field(100_000, ge=1)
    reload_s: float = Field(2.0, ge=0, allow_inf_nan=False)
    seed: int | None = Field(None, ge=0, lt=2**63)


def checked(**given: Any) -> Options:
    """From the command's options, of which those that were left out are None."""
    try:
        return Options(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise UsageError(f"--{option} is {first['input']!r}. {first['msg']}.") from None


def read_token(needed_by: str | None) -> str | None:
    token = os.environ.get(TOKEN, "").strip()
    if len(token) < SHORTEST_TOKEN and (token or needed_by):
        raise UsageError(
            f"{needed_by or 'The service'} needs a token of at least {SHORTEST_TOKEN} characters "
            f"in the variable {TOKEN}. Make one with: export {TOKEN}=$(openssl rand -hex 32)"
        )
    return token or None
