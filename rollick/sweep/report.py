"""Ranks a sweep's trials, and writes the table, the plot and the best settings."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from policies.errors import RunError, UsageError, nearest
from rollick.config.files import to_yaml
from rollick.config.nested import merge
from rollick.output.columns import aligned
from rollick.store import pieces
from rollick.store.folder import parse_metrics
from rollick.sweep.folder import VERSION, Record, Status, SweepFolder
from rollick.sweep.trial_run import excess_in
from rollick.sweep.trials import Sweep, Trial, describe, plain, task_of
from rollick.system.paths import METRICS
from rollick.tools.plot import plot

TABLE, RESULTS, PLOT, BEST = OUTPUTS = "results.txt", "results.json", "curves.png", "best.yaml"
MOST_CURVES = 10


@dataclass(frozen=True)
class Outcome:
    """`score` is the last value of the metric, and `steps` where the run stands.

    `stages_left` counts the stages of its curriculum after the one in which it had that score.
    `limit_excess` is 0 if it then kept its limits.
    """

    name: str
    seed: int
    values: dict[str, Any]
    status: Status
    error: str | None
    steps: int
    score: float | None
    stages_left: int
    limit_excess: float


@dataclass(frozen=True)
class Candidate:
    """The trials that differ only in their seed. Scores compare only within one `task`."""

    trials: list[Outcome]
    task: int

    @property
    def values(self) -> dict[str, Any]:
        return self.trials[0].values

    @property
    def scores(self) -> list[float]:
        return [trial.score for trial in self.trials if trial.score is not None]

    @property
    def score(self) -> float | None:
        return fmean(self.scores) if self.scores else None

    @property
    def limit_excess(self) -> float:
        """It is 0 only if every seed keeps its limits."""
        return fmean(trial.limit_excess for trial in self.trials)

    @property
    def complete(self) -> bool:
        return all(trial.status == "done" and trial.score is not None for trial in self.trials)


def outcome(folder: SweepFolder, name: str, trial: Trial, metric: str) -> Outcome:
    record, lines = folder.record(name) or Record(trial.values), _lines(folder, name)
    scored = next((one for one in lines[::-1] if isinstance(one.get(metric), int | float)), {})
    stages_left = 0
    if "stage" in scored and not metric.startswith("eval_"):
        stages_left = trial.resolved.last_stage - scored["stage"]
    return Outcome(
        name=name,
        seed=trial.seed,
        values=record.values,
        status=record.status,
        error=record.error,
        steps=lines[-1].get("steps", 0) if lines else 0,
        score=scored.get(metric),
        stages_left=stages_left,
        limit_excess=excess_in(scored, metric),
    )


def _lines(folder: SweepFolder, name: str) -> list[dict[str, Any]]:
    content = pieces.read(folder.read, f"{name}/{METRICS}")
    return list(filter(None, map(parse_metrics, content.splitlines())))


def lacking(folder: SweepFolder, name: str, metric: str) -> str:
    """Says why a trial that has finished has no score."""
    known = {"steps", *(key for line in _lines(folder, name) for key in line)}
    if metric in known:
        return f"{name} has no value of `{metric}`. If no episode has ended, raise `steps`."
    close = nearest(metric, known)
    return f"{name} has no metric `{metric}`. Correct `sweep.metric`: the nearest is `{close}`."


def ranked(folder: SweepFolder, sweep: Sweep, trials: Mapping[str, Trial]) -> list[Candidate]:
    """By task, and best first: those that have finished with every seed, then those that have
    come further in their curriculum, then those that are less over their limits, and then by score.
    """
    tasks: dict[str, int] = {}
    groups: dict[str, Candidate] = {}
    for name, trial in trials.items():
        key = name if sweep.section.population else plain(trial.values)
        task = tasks.setdefault(task_of(sweep, trial), len(tasks) + 1)
        candidate = groups.setdefault(key, Candidate([], task))
        candidate.trials.append(outcome(folder, name, trial, sweep.metric))
    sign = -1 if sweep.section.mode == "max" else 1

    def order(one: Candidate) -> tuple[Any, ...]:
        steps = sum(trial.steps for trial in one.trials)
        left = sorted((trial.stages_left for trial in one.trials), reverse=True)
        progress = one.task, not one.complete, one.score is None, left
        return *progress, one.limit_excess, sign * (one.score or 0), steps

    return sorted(groups.values(), key=order)


def table(sweep: Sweep, candidates: Sequence[Candidate]) -> str:
    swept, seeds = sweep.section.swept, len(candidates[0].trials) > 1
    spread = ["lowest", "highest"] if seeds else []
    rows = [["rank", *swept, sweep.metric, *spread, "steps", "status", "trials"]]
    ranks = Counter[int]()
    for one in candidates:
        ranks[one.task] += 1
        numbers = [one.score]
        if seeds:
            numbers += [min(one.scores, default=None), max(one.scores, default=None)]
        counts = Counter(trial.status for trial in one.trials)
        rows.append(
            [
                str(ranks[one.task]) if one.complete else "-",
                *(plain(one.values[key]).strip('"') for key in swept),
                *("-" if number is None else f"{number:.5g}" for number in numbers),
                f"{round(fmean(trial.steps for trial in one.trials)):,}",
                ", ".join(f"{n} {status}" if seeds else status for status, n in counts.items()),
                " ".join(trial.name for trial in one.trials),
            ]
        )
    notes = []
    if any(trial.stages_left for one in candidates for trial in one.trials):
        left = (" ".join(str(trial.stages_left) for trial in one.trials) for one in candidates)
        rows = [[*row, cell] for row, cell in zip(rows, ["stages left", *left], strict=True)]
    if any(trial.resolved.constraints for trial in sweep.trials):
        kept = (f"{one.limit_excess:.3g}" if one.scores else "-" for one in candidates)
        rows = [[*row, cell] for row, cell in zip(rows, ["limit excess", *kept], strict=True)]
        for task, first in {one.task: one for one in reversed(candidates)}.items():
            if first.limit_excess:
                which = f" of task {task}" if len(ranks) > 1 else ""
                notes.append(f"No candidate{which} keeps the limits with all its seeds.")
    if len(ranks) > 1:
        numbered = ["task", *(str(one.task) for one in candidates)]
        rows = [[cell, *row] for row, cell in zip(rows, numbered, strict=True)]
        notes.append(
            "Scores from different environments, opponents or limits do not compare, so each task "
            "is ranked apart. To rank all, evaluate them on one task: see `eval.env_args`."
        )
    lines = aligned(rows, gap=2)
    failed = [trial for one in candidates for trial in one.trials if trial.status == "failed"]
    notes += [f"{trial.name} failed: {trial.error}." for trial in failed]
    return "\n".join([*lines, *notes])


def write_results(folder: SweepFolder, sweep: Sweep, candidates: Sequence[Candidate]) -> None:
    listed = [
        {"values": one.values, "score": one.score, "complete": one.complete} | asdict(one)
        for one in candidates
    ]
    how = {"metric": sweep.metric, "mode": sweep.section.mode}
    folder.write_json(RESULTS, how | {"candidates": listed})
    folder.write(TABLE, f"{table(sweep, candidates)}\n".encode())
    drawn = [trial for one in candidates[:MOST_CURVES] for trial in one.trials]
    if runs := [folder.place(trial.name) for trial in drawn if trial.score is not None]:
        plot(runs, folder.place(PLOT), "steps", sweep.metric)


def write_best(
    folder: SweepFolder, sweep: Sweep, trials: Mapping[str, Trial], candidates: Sequence[Candidate]
) -> list[str]:
    """Returns the files, one for each task. Raises if no candidate has finished with all seeds."""
    folder.delete(BEST)
    firsts = {one.task: one for one in reversed(candidates)}
    if not any(one.complete for one in firsts.values()):
        done = [trial for one in candidates for trial in one.trials if trial.status == "done"]
        if done and all(trial.score is None for trial in done):
            raise UsageError(lacking(folder, done[0].name, sweep.metric))
        raise RunError(
            "No candidate has finished with all its seeds. Correct what made the trials fail, and "
            "give the same command again."
        )
    written = []
    for task, best in sorted(firsts.items()):
        if best.complete:
            written.append(BEST if len(firsts) == 1 else f"best-{task}.yaml")
            folder.write(written[-1], _settings_file(folder, sweep, trials, best).encode())
    return written


def _settings_file(
    folder: SweepFolder, sweep: Sweep, trials: Mapping[str, Trial], best: Candidate
) -> str:
    first = best.trials[0]
    settings, names = trials[first.name].settings, ", ".join(one.name for one in best.trials)
    notes = [f"The best of its sweep: {sweep.metric} was {best.score:.5g}, in {names}."]
    if best.limit_excess:
        notes.append("No candidate kept the limits. This one came closest.")
    if sweep.section.population:
        settings = merge(settings, first.values)
        notes.append(
            "These are the settings that this member of the population ended with. Training with "
            "them from the start does not repeat its run, which changed them on the way. The "
            f"trained policy is in {first.name}. It went through these settings:"
        )
    lines = [line for note in notes for line in textwrap.wrap(note, 98)]
    for change in (folder.record(first.name) or Record({})).history:
        lines.append(
            f"  from step {change['steps']:,}, in {change['trial']}: {describe(change['values'])}"
        )
    head = "".join(f"# {line}\n" for line in [f"Rollick sweep result, format {VERSION}", *lines])
    return head + to_yaml(settings)
