"""Keeps a stranger's run from running code, or reaching a host, that the user has not accepted.

What a run names or holds is a list of items. An item is accepted if it is the user's own, or if
this user has trained with it or trusted it before. Each of those is remembered as an empty file,
named after the item's digest.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policies.config import BUILT_IN_MEMORIES, NAMED_MODULES
from policies.errors import UsageError
from rollick.code import user_code
from rollick.code.stored_code import Code, StoredClass, files_at
from rollick.config import credentials, values
from rollick.store.checkpoints import with_lists

FOLDER = "~/.rollick/trusted"
MOST_ITEMS_NAMED = 6

Values = Mapping[str, Any]

log = logging.getLogger("rollick")
# What could not be written to FOLDER still holds for this process.
_unwritten: set[Path] = set()


@dataclass(frozen=True)
class Name:
    """`module:name` or `file.py:name` in the setting `key`. `code` is the source stored for it."""

    key: str
    text: str
    code: Code | None = None

    def content(self, run: Path | None) -> object:
        place = self.text.rpartition(":")[0]
        is_stored = self.code and place in self.code.places
        return self.text, None if is_stored else _held_by(run, files_at(place))

    def is_own(self, run: Path) -> bool:
        """It imports only what is the user's own, or stored source that has been accepted."""
        place, _, name = self.text.rpartition(":")
        if self.code and place in self.code.places:
            return user_code.defines(self.code.module_at(place), name, _is_users_module)
        if not (files := files_at(place)):
            return place.endswith(".py")  # whoever needs the file will say that it is missing
        if not all(_is_own_file(file, run) for file in files):
            return False
        return user_code.defines(user_code.module_at(place, self.text), name, _is_users_module)


@dataclass(frozen=True)
class Source:
    """The source code that a checkpoint holds for the setting `key`."""

    key: str
    code: Code

    @property
    def text(self) -> str:
        return f"the stored source of {', '.join(self.code.places)}"

    def content(self, run: Path | None) -> object:
        paths, texts = zip(*self.code.modules.values(), strict=True)
        return sorted(texts), _held_by(run, list(map(Path, paths)))

    def is_own(self, run: Path) -> bool:
        """Each module equals the user's file at its path, or the one that its name finds."""
        if _held_by(run, [Path(path) for path, _ in self.code.modules.values()]):
            return False
        places = {name: place for place, name in self.code.places.items()}
        return all(
            any(
                file.is_file() and _is_own_file(file, run) and file.read_bytes() == text
                for file in (Path(path), *files_at(places.get(name, name))[-1:])
            )
            for name, (path, text) in self.code.modules.items()
        )


@dataclass(frozen=True)
class Other:
    """What is never the user's own: a host, another run, a variable or a method to call."""

    key: str
    text: str

    def content(self, run: Path | None) -> object:
        return self.text

    def is_own(self, run: Path) -> bool:
        return False


Item = Name | Source | Other


def items_of(
    settings: Values, code: Values | None = None, counters: Values | None = None
) -> list[Item]:
    """What whole or partial `settings` name, with a checkpoint's stored `code` and `counters`."""
    model: Values = settings.get("model") or {}
    code = code or {}
    items: list[Item] = []
    for name in NAMED_MODULES:
        key, given, args = f"model.{name}", model.get(name), model.get(f"{name}_args")
        given = None if given in BUILT_IN_MEMORIES else given
        source = Code(**code[name]) if name in code else None
        if isinstance(given, StoredClass):
            source = given.code
            given = given.reference
        items += [Source(key, source)] if source and source.modules else []
        items += [*_named(key, given, source), *_tagged(args, f"{key}_args", source)]
    if "algorithm" in code and (source := Code(**code["algorithm"])).modules:
        items += [Source("algo", source), *_named("algo", settings.get("algo"), source)]
    else:
        items += _named("algo", settings.get("algo"))
    items += _tagged({key: value for key, value in settings.items() if key != "model"})
    # An environment that gets one of the user's variables could be told to send it anywhere.
    texts = list(_texts_for_environments(settings))
    reads_variable = any(key.endswith(values.FROM_ENV) for key, _ in texts)
    items += [Other(key, text) for key, text in texts if reads_variable or "://" in text]
    return [*items, *_in_settings(settings), *_in_counters(counters or {})]


def _texts_for_environments(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and re.search(r"\b(env_args|wrappers)\.", key):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts_for_environments(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_for_environments(item, key)


def _in_settings(settings: Values) -> Iterator[Item]:
    for prefix, section in (("", settings), ("eval.", settings.get("eval") or {})):
        yield from _named(f"{prefix}env", section.get("env"))
        for key in ("wrappers", "losses"):
            for one in section.get(key) or ():
                for given in one if isinstance(one, Mapping) else [one]:
                    yield from _named(prefix + key, given)
        for given in section.get("opponents") or ():
            if isinstance(given, str) and given != "random":
                yield _player(f"{prefix}opponents", given)
    yield from _named("callback", settings.get("callback"))
    yield from _place("data", settings.get("data"))
    yield from _place("bc.demos", (settings.get("bc") or {}).get("demos"))
    for name, stream in (settings.get("rewards") or {}).items():
        if isinstance(stream, Mapping):
            yield from _named(f"rewards.{name}.signal", stream.get("signal"))
            yield from _place(f"rewards.{name}.demos", stream.get("demos"))
    for own in (settings.get("groups") or {}).values():
        yield from _in_settings(own or {})
    if settings.get("start_from") is not None:
        yield _player("start_from", str(settings["start_from"]))
    for key in ("address", "tracker"):
        if settings.get(key) not in (None, "local"):
            yield Other(key, str(settings[key]))


def _player(key: str, given: str) -> Item:
    """A script, or else a run."""
    is_script = re.search(r":\w+$", given) and not os.path.exists(given) and "://" not in given
    return (Name if is_script else Other)(key, given)


def _in_counters(counters: Values) -> Iterator[Item]:
    """What a callback did to the run is done again when it resumes."""
    for method, args in counters.get("calls", ()):
        yield Other("call_envs", f"the method {method}")
        yield from _tagged(args, "call_envs")
    for key, (_, value) in counters.get("changed", {}).items():
        if not isinstance(value, int | float | None):
            yield Other(key, f"{key} = {with_lists(value)!r}")


def _named(key: str, given: Any, code: Code | None = None) -> Iterator[Item]:
    """Text without a colon is a registered id or a built-in name. A callable is the caller's."""
    if isinstance(given, str):
        if given.strip().startswith("unity:"):  # a program, which is nobody's source
            yield Other(key, given.strip())
        elif ":" in given:
            yield Name(key, given.strip(), code)
    elif isinstance(given, dict | list) and given and values.MISSING not in given:
        yield Other(key, repr(given))


def _place(key: str, given: Any) -> Iterator[Item]:
    """A URL, or a Minari dataset, which may name code in its turn."""
    if isinstance(given, str) and (re.match(r"\s*[\w+]{2,}:", given) or os.path.isdir(given)):
        yield Other(key, given)


def _tagged(plain: Any, key: str = "", code: Code | None = None) -> Iterator[Item]:
    for where, tag, content in values.tags_in(plain, key):
        if tag == values.FROM_ENV:
            yield Other(where, f"the environment variable {content}")
        elif tag in values.NAMING_TAGS:
            yield from _named(where, content, code)


def require(run: Path, items: Sequence[Item], trust: bool, given: Values | None = None) -> None:
    """Refuses the run unless all `items` are accepted. Those in the call's `given` settings are.

    `run` is its folder, or a checkpoint file. With `trust`, all are remembered instead.
    """
    if run.is_file() and run.parent.name == "checkpoints":
        run = run.parent.parent
    asked = {item.text for item in items_of(given or {})}
    asked |= {text for _, text in _texts_for_environments(given or {})}
    new = [item for item in items if item.text not in asked and not _is_known(item, run)]
    if trust:
        return _remember(run, new)
    refused: list[Item] = []
    for item in new:
        source = item.code if isinstance(item, Name) else None
        if any(isinstance(one, Source) and one.code == source for one in refused):
            continue  # to look at the name would run that source
        if not item.is_own(run):
            refused.append(item)
    if refused:
        named = list(dict.fromkeys(f"{one.text!r:.200} in `{one.key}`" for one in refused))
        more = f" and {len(named) - MOST_ITEMS_NAMED} more" * (len(named) > MOST_ITEMS_NAMED)
        raise UsageError(
            f"{run} would run or use what you have not written, trained with or trusted: "
            f"{credentials.hidden(', '.join(named[:MOST_ITEMS_NAMED]))}{more}. If you trust "
            "where the run came from, open it once with --trust, or trust=True in Python."
        )


def remember(
    run: Path | None, settings: Values, code: Values, counters: Values | None = None
) -> None:
    """Records that this user trains with these stored `settings`, in the folder `run`."""
    _remember(run, items_of(settings, code, counters))


def _remember(run: Path | None, items: Sequence[Item]) -> None:
    for record in {_record(item, run) for item in items} - _unwritten:
        try:
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.touch()
        except OSError as error:
            if not _unwritten:
                log.info(
                    "%s cannot be written (%s), so trust will not last.", FOLDER, error.strerror
                )
            _unwritten.add(record)


def _is_known(item: Item, run: Path) -> bool:
    record = _record(item, run)
    return record in _unwritten or os.path.exists(record)


def _record(item: Item, run: Path | None) -> Path:
    digest = hashlib.sha256(ascii((type(item).__name__, item.content(run))).encode())
    return Path(os.path.expanduser(FOLDER), digest.hexdigest())


def _held_by(run: Path | None, files: Sequence[Path]) -> list[bytes] | None:
    """The digests of those `files` that lie in the run, and of the code that they could import."""
    inside = [file for file in files if run and _is_inside(file, run)]
    if not inside:
        return None
    found = {file for file in inside if file.is_file()}
    for top in {file.parent for file in inside}:
        for folder, folders, names in os.walk(top):
            folders[:] = [one for one in folders if one.isidentifier() and one != "__pycache__"]
            found |= {Path(folder, one) for one in names if one.endswith(user_code.SUFFIXES)}
    digests = [hashlib.sha256(file.read_bytes()).digest() for file in sorted(found)]
    return [b"inside", *digests]


def _is_inside(file: Path, run: Path) -> bool:
    return file.resolve().is_relative_to(run.resolve())


def _is_own_file(file: Path, run: Path) -> bool:
    file = file.resolve()
    is_ours = any(map(file.is_relative_to, user_code.OUR_FOLDERS))
    # Python itself knows a standard library by this file, and there may be other Pythons about.
    is_standard = any((folder / "os.py").is_file() for folder in file.parents)
    is_installed = "-packages" in str(file)
    return not (is_ours or is_standard or is_installed or _is_inside(file, run))


def _is_users_module(name: str) -> bool:
    module = user_code.module_of(name)
    is_users = module and getattr(module, "__file__", None) and user_code.is_users(module)
    return bool(is_users) or name.startswith(user_code.STORED_PREFIX)
