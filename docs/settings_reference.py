"""Prints docs/settings.md from the code. `make docs` runs it, and a test compares the two."""

import json
from typing import Literal, get_args, get_origin

from rollick.algorithms import ALGORITHMS
from rollick.config.env_schema import EnvSettings
from rollick.config.nested import dotted, merge
from rollick.config.reward_schema import (
    CustomStreamSettings,
    GailSettings,
    NoveltySettings,
    SignalSettings,
    StreamSettings,
)
from rollick.config.schema import (
    OfflineSettings,
)
from rollick.config.validation import section_in

INTRODUCTION = """\
# Settings

<!-- Made by `make docs` from rollick/config and rollick/algorithms. -->

Give a setting on the command line, as in `--set model.memory=gru`, in a YAML file, or in
`settings=` in Python. Keys may be dotted or nested. Options such as `--steps` override `--set`,
which overrides the file.

Numbers may be written as `3e-4`, `1e6` or `1_000_000`, and counts also as `100k`, `1.5M` or
`1,000,000`. A key that is unknown, given twice, out of range or meaningless to the algorithm is
refused. One that does nothing beside your other settings gets a warning. A file may have up to
100 kB and 20 levels. Only [a trainer file of ML-Agents](ml-agents.md) may have YAML aliases.

An argument for your own code is [read by its annotation](runs.md#arguments-for-your-own-code), and
may be [an environment variable](runs.md#secrets). Naming a reward stream turns it on, even as
`rewards.rnd: null`, and `rewards.rnd: false` turns it off.

A default in the tables holds unless the [algorithm's own](#defaults-by-algorithm) replaces it.
A run's `config.yaml` has every value that it used."""

BY_ALGORITHM = """\
## Defaults by algorithm

Where a later row applies, it overrides the earlier ones. Large images are those of 36
pixels a side or more, and grids those of 10 to 16. `envs` is the number of environments over all
workers, from which `envs_per_worker` follows (at least 4). Atari games also get `reward_clip: 1`.

| Algorithm | When | Defaults |
|---|---|---|"""

WHEN = {
    "always": "Always",
    "gpu": "`device` cuda",
    "categories": "Only categories observed",
    "continuous": "Continuous actions",
    "sets": "Sets",
    "tables": "Scored rows",
    "boards": "Boards",
    "grids": "Grids",
    "memory": "Memory",
    "pixels": "Large images",
}

DERIVED = {
    "env": "required, unless `data` takes its place",
    "workers": "cores - 1, from 2 to 8",
    "envs_per_worker": "by algorithm",
    "batch": "one rollout from each worker",
    "epsilon_steps": "`steps` / 10",
}


def choices(annotation):
    """The words that a field of this type takes."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [word for inner in get_args(annotation) for word in choices(inner)]


def meaning(field):
    """With its choices, unless the description names them all."""
    text, words = " ".join(field.description.split()), dict.fromkeys(choices(field.annotation))
    if all(f"`{word}`" in text for word in words):
        return text
    return f"{text} Choices: {', '.join(f'`{word}`' for word in words)}."


def rows(section, prefix=""):
    """The fields that `section` itself declares."""
    for name, field in section.model_fields.items():
        if name == "rewards" or name not in section.__annotations__:
            continue
        if inner := section_in(field.annotation):
            if get_origin(field.annotation) is list:
                yield f"| `{name}` | `[]` | {field.description} |"
                name += "[]"
            yield from rows(inner, f"{name}.")
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
        default = DERIVED.get(prefix + name, default.replace('"', ""))
        yield f"| `{prefix}{name}` | {default} | {meaning(field)} |"


def page():
    lines = [INTRODUCTION]
    lineages = (reversed(algorithm.settings.__mro__) for algorithm in ALGORITHMS.values())
    classes = dict.fromkeys(one for lineage in lineages for one in lineage)
    sections = [
        one for one in classes if issubclass(one, EnvSettings) and one is not OfflineSettings
    ]
    streams = [StreamSettings, SignalSettings, NoveltySettings, GailSettings, CustomStreamSettings]
    for section in sections + streams:
        lines += ["", f"## {section.__doc__}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += rows(section, "rewards.NAME." * (section in streams))
    lines += ["", BY_ALGORITHM]
    for algo, algorithm in ALGORITHMS.items():
        for name, when in WHEN.items():
            if layer := merge(getattr(algorithm.defaults, name)):
                values = ", ".join(
                    f"{k} {json.dumps(v)}".replace('"', "") for k, v in dotted(layer)
                )
                lines.append(f"| {algo if name == 'always' else ''} | {when} | {values} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
