"""Makes a run's report, and gives it as a page, as data or as text."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from policies.errors import UsageError
from rollick.config import credentials
from rollick.evaluation import Playing
from rollick.store import places
from rollick.store.checkpoints import WITHOUT_ENV, Checkpoint
from rollick.tools.output import prepare
from rollick.tools.report.contents import Report
from rollick.tools.report.logged import examine_on_logs
from rollick.tools.report.page import render
from rollick.tools.report.played import Examination
from rollick.training.findings import QUESTIONS, as_options, findings_among
from rollick.training.history import some_lines
from rollick.training.players import find_script
from rollout.scripts import Script

# The fields of a report that only the page needs. The run folder has the first two.
ONLY_DRAWN = "settings", "lines", "curves_compare"


def report(
    run: str,
    out: str | None = None,
    rules: Sequence[str] = (),
    episodes: int | None = None,
    **playing: Any,
) -> Report:
    path = prepare(out, {".html": ()}, "") if out else None
    how, scripts = Playing(**playing), list(map(_rule, rules))
    if find_script(run):
        raise UsageError(f"A report is of a run, and {run} is a script. Give it with --rule.")
    with ExitStack() as stack:
        folder = stack.enter_context(places.run_to_read(run))
        player = how.open(folder)
        assert isinstance(player, Checkpoint)
        found = Report(
            run=run,
            algo=player.settings["algo"],
            steps=player.learner["steps"],
            best=how.best,
            greedy=player.greedy,
            settings=player.trained_with,
            lines=[] if folder.is_file() else some_lines(_with_metrics(run, stack)),
        )
        _examine(found, folder, player, how, scripts, episodes)
    if not found.lines:
        found.left_out.append("There are no metrics, so there are no curves.")
    found.checks.sort(key=lambda check: list(QUESTIONS).index(check.kind))
    if path:
        places.write(path, render(found).encode(errors="replace"))
    return found


def _with_metrics(run: str, stack: ExitStack) -> Path:
    return stack.enter_context(places.metrics_to_read(run))


def _rule(name: str) -> Script:
    if (script := find_script(name)) is None:
        raise UsageError(
            f"--rule takes a script, as path/to/file.py:policy, and {name} is none. To set runs "
            "side by side, use `rollick compare`."
        )
    return script


def _examine(
    found: Report,
    folder: Path,
    player: Checkpoint,
    how: Playing,
    rules: Sequence[Script],
    episodes: int | None,
) -> None:
    trained = player.trained_with
    if player.settings["env"] is not None:
        Examination(found, folder, player, how).run(rules, episodes)
    elif player.fingerprint == WITHOUT_ENV:
        how.refuse_playing()
        examine_on_logs(found, player, rules, trained["data"] or trained["bc"]["demos"], how.seed)
    elif rules or how.opponent:
        raise UsageError("--rule and --opponent need an environment to play in. Give --env.")
    else:
        found.left_out.append(
            "This run names no environment, as it was made in Python, so nothing is played or "
            "checked. Give it again with `--env path/to/file.py:callable`."
        )


def as_data(found: Report) -> dict[str, Any]:
    data = {"findings": findings_among(found.checks)} | vars(found)
    return {name: _plain(value) for name, value in data.items() if name not in ONLY_DRAWN}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        value = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return credentials.hidden(value) if isinstance(value, str) else value


def as_text(found: Report) -> str:
    lines = []
    for one in findings_among(found.checks):
        options = f" Try {as_options(one.settings)}." if one.settings else ""
        lines += [f"{one.title}. {one.evidence}", f"  {one.advice}{options}"]
    lines = lines or [f"{found.without_findings}."]
    lines += [f"Undecided: {one.evidence}" for one in found.checks if one.outcome == "open"]
    return credentials.hidden("\n".join([*lines, *found.left_out]))
