"""Reads settings from files and from `--set KEY=VALUE`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from policies.errors import UsageError
from rollick.config import yaml_text
from rollick.config.nested import dotted, refuse_repeats
from rollick.config.released import with_released_behaviour, without_former_limit
from rollick.config.validation import BadSetting
from rollick.config.yaml_text import to_yaml as to_yaml
from rollick.system.paths import HEADER_START
from rollick.system.paths import config_path as config_path

FORMAT = 3
HEADER = f"{HEADER_START} {FORMAT}\n"
LARGEST_FILE = 100_000
# The stored form of an argument takes up to three levels for each of its own.
DEEPEST_IN_A_RUN = 120
PATH_KEYS = ".demos", ".signal", "model.encoder", "model.network", "model.memory"


def read_settings(path: Path) -> dict[str, Any]:
    """Reads a settings file. Its size is limited, unless a run wrote it."""
    content = _read(path, LARGEST_FILE + 1)
    if _format(content.decode(json.detect_encoding(content), "replace")):
        return read_run_settings(path, {})
    if len(content) > LARGEST_FILE:
        raise UsageError(f"{path} is over {LARGEST_FILE:,} bytes, so it is no settings file.")
    return _parse(path, content, yaml_text.DEEPEST)


def read_run_settings(path: Path, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a run's `config.yaml`. A `saved` setting that the file's end cuts is left out."""
    content = _read(path, -1)
    starts = [found.start() for found in re.finditer(rb"^\w", content, re.MULTILINE)]
    if starts:
        last = content[starts[-1] :]
        name = last.partition(b":")[0].decode(errors="replace")
        entries = [to_yaml({k: v}).encode() for k, v in saved.items() if k.startswith(name)]
        if any(entry.startswith(last) and entry.rstrip() != last.rstrip() for entry in entries):
            content = content[: starts[-1]]
    return _parse(path, content, DEEPEST_IN_A_RUN)


def _read(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from None


def _text(path: Path, content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not text that YAML can read. Save it as UTF-8.") from None


def _format(text: str) -> int | None:
    found = re.match(rf"{HEADER_START} (\d{{1,9}})", text)
    return int(found[1]) if found else None


def _parse(path: Path, content: bytes, deepest: int) -> dict[str, Any]:
    text = _text(path, content)
    version = _format(text)
    if version and version > FORMAT:
        raise UsageError(
            f"{path} has run folder format {version}, and this Rollick reads up to format "
            f"{FORMAT}. Upgrade Rollick."
        )
    values = yaml_text.parse(text, str(path), deepest=deepest, literal=version == 1)
    if not isinstance(values, dict | None):
        cause = yaml_text.likely_cause(values) if isinstance(values, str) else None
        found = f" It begins {values[:40]!r}: {cause}." if cause else ""
        raise UsageError(f"{path} should hold `key: value` lines, such as `lr: 3e-4`.{found}")
    values = values or {}
    refuse_repeats(values, str(path))
    if version == 1:
        return with_released_behaviour(values)
    return without_former_limit(values) if version == 2 else values


@contextmanager
def naming_lines(paths: Sequence[Path], overrides: Mapping[str, Any]) -> Iterator[None]:
    """Adds the file and the line of a bad setting to its error message."""
    try:
        yield
    except BadSetting as error:
        for path in () if error.key in dict(dotted(overrides)) else reversed(paths):
            text = _text(path, _read(path, -1))
            if line := yaml_text.line_of(error.key, text, DEEPEST_IN_A_RUN):
                raise UsageError(f"{path}, line {line}: {error}") from None
        raise


def read_assignment(text: str) -> dict[str, Any]:
    key, equals, value = (piece.strip() for piece in text.partition("="))
    if not key or not equals:
        raise UsageError(f"--set takes KEY=VALUE, such as lr=3e-4, and got {text!r}.")
    # A path may hold anything that YAML gives a meaning to, and a command line has no comments.
    is_path = key in ("out", "env", "eval.env", "start_from", "callback") or key.endswith(PATH_KEYS)
    is_quoted = re.fullmatch(r"'.*'|\".*\"", value)
    has_hash = " #" in f" {value}" and not value.startswith(("'", '"', "[", "{"))
    return {
        key: value
        if (is_path and not is_quoted) or has_hash
        else yaml_text.parse(value, f"--set {key}", key)
    }
