"""Opens a stored run, in the same way for every command.

Its settings come from three layers, and a later one wins: the newest checkpoint, then
`config.yaml`, then the call.
"""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from policies.config import NAMED_MODULES
from policies.errors import UsageError
from rollick.algorithms import resolve
from rollick.code.stored_code import Code, StoredClass
from rollick.config import arguments, scalars
from rollick.config.env_schema import EnvSettings
from rollick.config.files import naming_lines, read_run_settings
from rollick.config.nested import KeyPath, dotted, is_arguments, joined, merge, walk
from rollick.config.schema import Settings
from rollick.config.validation import validate
from rollick.loading import trust as trusting
from rollick.store import checkpoints, places
from rollick.store.checkpoints import Checkpoint
from rollick.system.paths import CONFIG, config_path

Values = Mapping[str, Any]
Env = str | Callable[..., Any]

MODEL_KEYS = [name + suffix for name in NAMED_MODULES for suffix in ("", "_args")]
# The settings that matter when a policy only plays. The others say how it is trained.
PLAYING = ["env", "env_args", "wrappers", "eval.longest", "envs_per_worker", "step_timeout_s"]
PLAYING += ["eval.env", "eval.env_args", "eval.wrappers", "eval.envs", "constraints"]
PLAYING += [f"model.{name}" for name in MODEL_KEYS]
MOST_KEYS_NAMED = 6

log = logging.getLogger("rollick")


def open_run(
    run: str | os.PathLike[str],
    best: bool = False,
    env: Env | None = None,
    asked: Values | None = None,
    evaluated: bool = False,
    trust: bool = False,
) -> Checkpoint:
    """The policy that a user means, with the settings under which it plays.

    `run` is a folder, or a checkpoint file, which stands alone. In the result, `env` may be a
    callable, and each of the model's custom modules a StoredClass. If it is to be `evaluated`,
    `env`, `env_args` and `wrappers` are those of the run's evaluation, and the call's over them.
    Only then may they be used: otherwise just the policy's own code is checked, or given `trust`.
    """
    with places.run_to_read(run) as path:
        return _open(path, best, env, _to_play(asked or {}), evaluated, trust)


def open_without_run(env: Env | None, asked: Values) -> dict[str, Any]:
    """The settings under which a scripted policy plays."""
    values = merge(_to_play(asked, also="model.max_items"))
    named = values.pop("env", None)
    checked = validate(EnvSettings, values)
    return checked.to_dict() | {"env": named if env is None else env}


def _to_play(asked: Values, also: str = "") -> dict[str, Any]:
    """In a call that only plays, `eval.env_args` is the same as `env_args`, and so on."""
    if others := [key for key in _leaves(merge(asked)) if not _plays(key) and key != also]:
        raise UsageError(
            f"`{others[0]}` has no effect when a policy only plays. "
            f"These settings have: {', '.join(PLAYING)}."
        )
    asked = dict(asked)
    if isinstance(asked.get("eval"), Mapping):
        asked |= {f"eval.{key}": value for key, value in asked.pop("eval").items()}
    for key in [key for key in asked if re.match(r"eval\.(env|env_args|wrappers)($|\.)", key)]:
        name, value = key.removeprefix("eval."), asked.pop(key)
        earlier = asked.pop(name, None)
        asked[name] = earlier | value if name == "env_args" and earlier else value
    return asked


def _open(
    path: Path, best: bool, env: Env | None, asked: Values, evaluated: bool, trust: bool
) -> Checkpoint:
    latest = checkpoints.latest(path)
    chosen = checkpoints.best(path) if best and path.is_dir() else latest
    saved, edited = latest.settings, _with_config(path, latest.settings, _plays)
    values = saved | {key: edited[key] for key in PLAYING if key in saved}
    own = {key: value for key, value in edited["eval"].items() if _plays(f"eval.{key}")}
    values["eval"] = saved["eval"] | own
    if evaluated:
        from rollick.loading import env_roles  # `load` does without gymnasium

        values["curriculum"] = edited["curriculum"]
        if env is not None or "env" in asked:
            values["eval"]["env"] = None
        with naming_lines([config] if (config := _config_to_read(path)).is_file() else [], {}):
            checked = resolve.check_to_play(values)
        trusting.require(path, trusting.items_of({"eval": {"env": checked.eval.env}}), trust)
        values |= env_roles.evaluated(checked.to_dict())
    # The best policy may be older than a change of the model's code, and then keeps its own.
    was, now = saved["model"], edited["model"]
    changed = [key for key in MODEL_KEYS if not _equal(now.get(key), was.get(key))]
    values["model"] = chosen.settings["model"] | {key: now[key] for key in changed}
    checked, found = _with_call(path, _with_code(values, chosen), env, asked, resolve.check_to_play)
    settings = checked.to_dict() | {"env": found}
    keys = ["model", "env", "env_args", "wrappers"] if evaluated else ["model"]
    used = {key: settings[key] for key in keys}
    if evaluated and found is None:  # the return is then estimated from these
        used |= {key: saved[key] for key in ("data", "bc")}
    code = {name: one for name, one in chosen.code.items() if name == "algorithm"}
    if code or "custom" in (chosen.model_config.head, chosen.model_config.critic):
        used["algo"] = settings["algo"]
    trusting.require(path, trusting.items_of(used, code), trust, _given(settings, env, asked))
    return dataclasses.replace(chosen, settings=settings, trained_with=saved)


def open_to_resume(
    path: Path, env: Env | None, asked: Values, trust: bool = False
) -> tuple[Settings, Env | None, Checkpoint | None]:
    """The settings and environment to go on with, and the checkpoint if the run has saved one."""
    unsaved = not checkpoints.has_any(path) and _config_to_read(path).is_file()
    latest = None if unsaved else checkpoints.latest(path)
    values = _with_config(path, latest.settings if latest else {}, lambda key: bool(latest))
    if "workers" in asked:
        values["max_workers"] = None
    elif asked.get("max_workers"):
        values.pop("workers", None)
    if "algo" not in asked:  # checking the settings imports its file
        trusting.require(path, trusting.items_of({"algo": str(values.get("algo"))}), trust)
    checked, found = _with_call(path, _with_code(values, latest) if latest else values, env, asked)
    settings = checked.to_dict() | {"env": found}
    items = trusting.items_of(settings, counters=latest.counters if latest else None)
    trusting.require(path, items, trust, _given(settings, env, asked))
    if latest:
        named = _leaves(merge(asked)).keys() - {"env", "out"}
        _log_changes("The call", values, checked.to_dict(), lambda key: key in named)
    needs_none = latest.fingerprint == checkpoints.WITHOUT_ENV if latest else checked.data
    return checked, found if needs_none else required_env(found), latest


def settings_of(run: Path) -> dict[str, Any]:
    """A run's settings in plain form. It need not have a whole checkpoint."""
    saved: Values = {}
    with suppress(UsageError):
        saved = checkpoints.latest(run).settings
    return _with_config(run, saved, lambda key: False)


def apart_from_seed(settings: Values) -> tuple[tuple[str, str], ...]:
    """A key that is equal for runs that differ only in their seed. Key order does not count."""
    return tuple(sorted((key, str(value)) for key, value in dotted(settings) if key != "seed"))


def required_env(env: Env | None) -> Env:
    if env is None:
        raise UsageError(
            "This run names no environment: it was made in Python, or there was none. "
            "Pass it again: --env path/to/file.py:callable, or env= in Python."
        )
    return env


def _given(settings: Values, env: Env | None, asked: Values) -> dict[str, Any]:
    """The part of the checked `settings` that the call gave, which needs no trust."""
    return _part_of(settings, merge(asked) | ({} if env is None else {"env": env}))


def _part_of(settings: Any, given: Any) -> Any:
    if not (isinstance(settings, Mapping) and isinstance(given, Mapping)):
        return settings
    return {key: _part_of(settings[key], given[key]) for key in given if key in settings}


def _plays(key: str) -> bool:
    return any(key == one or key.startswith(f"{one}.") for one in PLAYING)


def _config_to_read(run: Path) -> Path:
    """A folder that holds only a user's settings file starts from that file."""
    return config_path(run) if config_path(run).exists() else run / CONFIG


def _with_config(run: Path, saved: Values, matters: Callable[[str], bool]) -> dict[str, Any]:
    """The checkpoint's settings with the file's laid over them. It logs what `matters`."""
    if not (config := _config_to_read(run)).is_file():
        return dict(saved)
    if config.name != CONFIG:
        log.info("The run's settings are in %s. The %s beside it is not read.", config, CONFIG)
    written = scalars.as_saved(merge(read_run_settings(config, saved)), saved)
    values = _overlaid(config, saved, written)
    if lacking := [key for key in _lacking(saved, written) if matters(key)]:
        more = len(lacking) - MOST_KEYS_NAMED
        names = ", ".join(lacking[:MOST_KEYS_NAMED]) + (f" and {more} more" if more > 0 else "")
        log.warning("%s lacks %s. The checkpoint's values fill in.", config, names)
    _log_changes(config.name, saved, values, matters)
    return values


def _overlaid(config: Path, saved: Values, written: Values) -> dict[str, Any]:
    """A set of arguments is one setting here, so that deleting an argument removes it."""
    values = dict(saved)
    for key, value in written.items():
        if not _is_section(key, saved.get(key)):
            values[key] = value
        elif isinstance(value, Mapping | None):
            values[key] = _overlaid(config, saved[key], value or {})
        elif key in ("model", "eval"):
            raise UsageError(f"{config}: `{key}` is a section; set its keys as {key}.NAME.")
        else:
            values[key] = value
    return values


def _is_section(key: str, value: Any) -> bool:
    return (
        isinstance(value, Mapping) and not is_arguments(key) and key not in ("image_layout", "sets")
    )


def _lacking(saved: Values, written: Any, prefix: str = "") -> Iterator[str]:
    for key, value in saved.items():
        if _is_section(key, value) and isinstance(written.get(key), Mapping | None):
            yield from _lacking(value, written.get(key) or {}, f"{prefix}{key}.")
        elif key not in written:
            yield prefix + key


def _with_code(values: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """A module that has the same name as in the checkpoint gets the code stored there."""
    model = dict(values["model"])
    for name, code in checkpoint.code.items():
        if name in NAMED_MODULES and model[name] == checkpoint.settings["model"][name]:
            model[name] = StoredClass(model[name], Code(**code))
    return values | {"model": model}


def _with_call(
    run: Path,
    stored: dict[str, Any],
    env: Env | None,
    asked: Values,
    check: Callable[[Values], Settings] = resolve.check,
) -> tuple[Settings, Env | None]:
    env = asked.get("env") if env is None else env
    asked = {key: value for key, value in asked.items() if key != "env"}
    config = _config_to_read(run)
    with naming_lines([config] if config.is_file() else [], asked):
        if env is not None:
            from rollick.loading.env_settings import with_env  # `load` does without gymnasium

            # `with_env` reads these two, and the run's file may hold anything.
            validate(EnvSettings, {k: stored[k] for k in ("env_args", "wrappers") if k in stored})
            stored = with_env(stored, env)
        values = merge(stored, asked)
        env = values.pop("env", None)
        return check(values), env


def _leaves(values: Values) -> dict[str, Any]:
    """Each setting and each whole argument, by its dotted key."""

    def is_argument(path: KeyPath) -> bool:
        return any(map(is_arguments, path[:-1]))

    leaves = {}
    for path, value in walk(values, enters=lambda path, _: not is_argument(path)):
        is_stored_as_list = isinstance(value, tuple) and not is_argument(path)
        leaves[joined(path)] = list(value) if is_stored_as_list else value
    return leaves


def _equal(one: Any, other: Any) -> bool:
    return repr(one) == repr(other)  # NaN equals itself here, and 1 differs from True


def _log_changes(
    source: str, before: Values, after: Values, matters: Callable[[str], bool]
) -> None:
    was, now = _leaves(before), _leaves(after)
    for key in filter(matters, was | now):
        if key not in now:
            log.info("%s removes `%s`, which was %s.", source, key, arguments.shown(was[key], key))
        elif key not in was:
            log.info("%s sets `%s` to %s.", source, key, arguments.shown(now[key], key))
        elif not _equal(was[key], now[key]):
            old, new = arguments.shown(was[key], key), arguments.shown(now[key], key)
            log.info("%s changes `%s` from %s to %s.", source, key, old, new)
