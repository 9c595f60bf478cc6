"""Settings as nested dicts, before they are checked and after they are stored."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from policies.errors import UsageError
from rollick.config.validation import BadSetting

DEEPEST_KEY = 4

# The keys that lead to a value, outermost first.
KeyPath = tuple[Any, ...]


def walk(
    values: Mapping[Any, Any],
    enters: Callable[[KeyPath, Mapping[Any, Any]], bool] = lambda path, mapping: True,
    above: KeyPath = (),
) -> Iterator[tuple[KeyPath, Any]]:
    """Each value with its path. A mapping that it `enters` is replaced by the values inside it."""
    for key, value in values.items():
        path = (*above, key)
        if isinstance(value, Mapping) and enters(path, value):
            yield from walk(value, enters, path)
        else:
            yield path, value


def joined(path: KeyPath) -> str:
    return ".".join(map(str, path))


def dotted(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value that is no mapping, by its dotted key."""
    return ((joined(path), value) for path, value in walk(settings))


def is_arguments(name: object) -> bool:
    """Whether the setting holds keyword arguments for the user's code, or other names of theirs."""
    of_modules = "encoder_args", "network_args", "memory_args"
    return name in ("env_args", *of_modules, "args", "worker_resources")


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key. `a.b` is the key `b` in the section `a`.

    An argument's value is replaced whole, and its keys are left alone. Only a dotted key, such
    as `env_args.config.vehicles`, reaches inside one.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            head, dot, rest = str(key).partition(".")
            known = merged[head] if isinstance(merged.get(head), Mapping) else {}
            if is_arguments(head) and dot:
                value = _with_item(known, rest, value, head)
            elif is_arguments(head) and isinstance(value, Mapping):
                value = {**known, **value}
            elif dot or isinstance(value, Mapping):
                value = merge(known, {rest: value} if dot else value)
            merged[head] = value
    return merged


def _with_item(container: Any, path: str, value: Any, where: str) -> Any:
    """A copy of a dict or a dataclass, with `value` at the dotted `path`."""
    name, _, rest = path.partition(".")
    if isinstance(container, Mapping | None):
        container = container or {}
        by_text = {str(key): key for key in container}
        if path in by_text:
            return {**container, by_text[path]: value}
        key = by_text.get(name, name)
        item = _with_item(container.get(key), rest, value, f"{where}.{name}") if rest else value
        return {**container, key: item}
    if name in getattr(container, "__dataclass_fields__", ()):
        item = (
            _with_item(getattr(container, name), rest, value, f"{where}.{name}") if rest else value
        )
        return dataclasses.replace(container, **{name: item})
    raise BadSetting(
        f"`{where}` is {container!r:.80}, which has no key `{name}`. Give the whole value.",
        f"{where}.{path}",
    )


def refuse_repeats(layer: Mapping[str, Any], where: str) -> None:
    written = walk(layer, enters=lambda path, _: len(path) <= DEEPEST_KEY)
    counts = Counter(joined(path) for path, _ in written if isinstance(path[-1], str))
    for key, count in counts.items():
        if count > 1:
            raise UsageError(f"{where} gives `{key}` both nested and dotted. Delete one of them.")
