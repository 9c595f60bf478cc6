"""`sweep.json`: what a folder's sweep is, so that the same command can continue it."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from policies.errors import UsageError
from rollick.config.nested import dotted
from rollick.store import migrations
from rollick.sweep.folder import VERSION, SweepFolder
from rollick.sweep.report import OUTPUTS
from rollick.sweep.trials import Sweep, Trial, describe, plain
from rollick.system.paths import METRICS

MANIFEST = "sweep.json"
# They say where trials run, and not what they learn.
FREE = "address", "wait_timeout_s"


def claim(folder: SweepFolder, sweep: Sweep, token: str) -> dict[str, Trial]:
    """Names the trials, and writes the manifest. A trial that has begun keeps its name.

    A node that can read `token` in the manifest has the driver's folder.
    """
    settings, begun = _fixed_settings(sweep), dict[str, Any]()
    if (stored := folder.read_json(MANIFEST)) is None:
        _refuse_taken(folder)
    elif not all(isinstance(stored.get(key), dict) for key in ("trials", "settings")):
        raise folder.damaged(MANIFEST)
    elif begun := {name: one for name, one in stored["trials"].items() if folder.record(name)}:
        _refuse_change(folder, stored["settings"], settings)
    wanted = {_identity(trial.values, trial.seed): trial for trial in sweep.trials}
    trials = {}
    for name, one in begun.items():
        if (trial := wanted.pop(_identity(one["values"], one["seed"]), None)) is None:
            raise UsageError(
                f"{folder.out} holds {name}, with {describe(one['values'] | {'seed': one['seed']})}"
                ", which this sweep lacks. A sweep can only grow: put that back, or choose "
                "another --out."
            )
        trials[name] = trial
    names = (name for n in itertools.count() if (name := f"trial-{n:03d}") not in begun)
    trials = dict(sorted([*trials.items(), *zip(names, wanted.values(), strict=False)]))
    listed = {name: {"values": one.values, "seed": one.seed} for name, one in trials.items()}
    about = {"token": token, "begun_in": sweep.begun_in, "settings": settings, "trials": listed}
    folder.write_json(MANIFEST, about)
    return trials


def begun_in(folder: SweepFolder) -> int:
    """The version of the files with which the folder's sweep began."""
    stored = None if Path(folder.out).is_file() else folder.read_json(MANIFEST)
    return VERSION if stored is None else migrations.sweep_manifest(stored)["begun_in"]


def is_shared(folder: SweepFolder, token: str) -> bool:
    return (folder.read_json(MANIFEST) or {}).get("token") == token


def _identity(values: Mapping[str, Any], seed: int) -> str:
    return plain([sorted(values.items()), seed])


def _fixed_settings(sweep: Sweep) -> dict[str, str]:
    """What must stay the same for old and new trials to be comparable."""
    section, fixed = sweep.section, dict(sweep.base)
    if section.early_stopping or section.population:  # they have acted on the metric
        fixed["sweep"] = {"metric": sweep.metric, "mode": section.mode}
        for name in ("early_stopping", "population"):
            if one := getattr(section, name):
                fixed["sweep"][name] = one.to_dict()
    if section.population:
        fixed["sweep"]["random"] = section.ranges
    ignored = *FREE, *section.swept
    return {key: plain(value) for key, value in dotted(fixed) if key not in ignored}


def _refuse_change(folder: SweepFolder, was: Mapping[str, str], now: Mapping[str, str]) -> None:
    for key in {**was, **now}:
        if was.get(key) != now.get(key):
            raise UsageError(
                f"{folder.out} holds a sweep in which `{key}` is {was.get(key, 'not set')}, and "
                f"now it is {now.get(key, 'not set')}. Put it back, or choose another --out."
            )


def _refuse_taken(folder: SweepFolder) -> None:
    taken = [name for name in (METRICS, *OUTPUTS) if folder.read(name) is not None]
    if taken := taken + folder.names("trial-000"):
        raise UsageError(f"{folder.out} holds {taken[0]}, and no sweep. Choose another --out.")
