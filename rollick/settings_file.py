"""Settings as YAML: in files, and after `--set KEY=`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from policies.errors import UsageError
from rollick.validation import BadSetting

FORMAT = 2
HEADER = f"# Rollick run folder, format {FORMAT}\n"
LARGEST_FILE = 100_000
DEEPEST = 20
PATH_KEYS = ".demos", ".signal", "model.encoder", "model.network"


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number, and refuses what would be misread or take forever."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.check_event(yaml.AliasEvent):
            raise self._refusal("aliases (*name) are not read; write the value out")
        if self.depth > DEEPEST:
            raise self._refusal(f"it nests more than {DEEPEST} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise self._refusal(f"`{key.value}` is given twice; keep one", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def _refusal(self, problem: str, mark: Any = None) -> yaml.YAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=mark or self.get_mark())


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"),
        list("-+.0123456789"),
    )


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{where}{line}: {error.problem}{hint}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{where} is not text that YAML can read. Save it as UTF-8.") from None
    except ValueError as error:
        raise UsageError(f"{where}: {error}. Put quotes around a value that is text.") from None


def config_path(run: Path) -> Path:
    return run / "config.yaml"


def read_settings(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(content) > LARGEST_FILE:
        raise UsageError(f"{path} is over {LARGEST_FILE:,} bytes, so it is no settings file.")
    values = _parse(content, str(path))
    if not isinstance(values, dict | None):
        raise UsageError(f"{path} should hold `key: value` lines, such as `lr: 3e-4`.")
    return values or {}


@contextmanager
def naming_lines(paths: Sequence[Path], overrides: Mapping[str, Any]) -> Iterator[None]:
    """Adds to the complaint about a setting the file and the line that gave it."""
    try:
        yield
    except BadSetting as error:
        for path in () if error.key in dict(dotted(overrides)) else reversed(paths):
            for key, line in _lines(yaml.compose(path.read_bytes(), _Loader)):
                if key == error.key:
                    raise UsageError(f"{path}, line {line}: {error}") from None
        raise


def _lines(node: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield f"{prefix}{key.value}", key.start_mark.line + 1
        yield from _lines(value, f"{prefix}{key.value}.")


def dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def read_assignment(text: str) -> dict[str, Any]:
    key, equals, value = (piece.strip() for piece in text.partition("="))
    if not key or not equals:
        raise UsageError(f"--set takes KEY=VALUE, such as lr=3e-4, and got {text!r}.")
    # A path may hold anything that YAML gives a meaning to.
    is_path = key in ("out", "env", "start_from", "callback") or key.endswith(PATH_KEYS)
    return {key: value if is_path else _parse(value, f"--set {key}")}


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def is_plain(value: Any) -> bool:
    """Whether a settings file can hold `value`."""
    if isinstance(value, dict):
        return all(type(key) is str and is_plain(inner) for key, inner in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return type(value) in (bool, int, float, str, type(None))
