"""Runs a sweep from its start, or from where it stopped, to its results."""

import logging
import uuid
from collections.abc import Callable, Mapping

from rollick.sweep import manifest, report
from rollick.sweep.folder import Record, SweepFolder
from rollick.sweep.trial_run import Assignment
from rollick.sweep.trials import Sweep, Trial, describe, to_train
from rollick.sweep.tuning import open_tune
from rollick.system.process import let_threads_sleep

log = logging.getLogger("rollick")


def run_sweep(sweep: Sweep, folder: SweepFolder, show: Callable[[str], None]) -> None:
    let_threads_sleep()
    token = uuid.uuid4().hex
    with folder.locked():
        trials = manifest.claim(folder, sweep, token)
        try:
            _train(folder, sweep, trials, token)
        except KeyboardInterrupt:
            log.warning("Interrupted. The same command continues the sweep in %s.", folder.out)
            raise
        candidates = report.ranked(folder, sweep, trials)
        show(report.table(sweep, candidates))
        report.write_results(folder, sweep, candidates)
        best = report.write_best(folder, sweep, trials, candidates)
    show(f"Plot: {folder.place(report.PLOT)}\nBest settings: {', '.join(map(folder.place, best))}")


def _train(folder: SweepFolder, sweep: Sweep, trials: Mapping[str, Trial], token: str) -> None:
    records = {name: folder.record(name) or Record(one.values) for name, one in trials.items()}
    left = [name for name, one in records.items() if one.status in ("unfinished", "failed")]
    log.info("The sweep has %d trials, of which %d are left to run.", len(trials), len(left))
    if not left and not _stopped_seeds(folder, sweep, trials):
        return

    def note_end(name: str, crash: str | None) -> None:
        if crash:
            record = folder.record(name) or records[name]
            record.status, record.error = "failed", crash
            folder.write_record(name, record)
        _log_end(folder, sweep, report.outcome(folder, name, trials[name], sweep.metric))

    assignment = Assignment(
        folder.out,
        token,
        sweep.metric,
        sweep.every_steps,
        population=bool(sweep.section.population),
        settings={name: to_train(sweep, trial) for name, trial in trials.items()},
        values={name: trial.values for name, trial in trials.items()},
        mode=sweep.section.mode,
    )
    with open_tune(sweep, trials, assignment, note_end) as tune:
        if left:
            tune.run(left, records, scheduled=True)
        if stopped := _stopped_seeds(folder, sweep, trials):
            log.info("%s go on, since other seeds of theirs have finished.", ", ".join(stopped))
            tune.run(stopped, records, scheduled=False)


def _stopped_seeds(folder: SweepFolder, sweep: Sweep, trials: Mapping[str, Trial]) -> list[str]:
    """A candidate is ranked on all its seeds, so if one has finished, the others must too."""
    if not sweep.section.early_stopping:
        return []
    return [
        trial.name
        for candidate in report.ranked(folder, sweep, trials)
        if any(trial.status == "done" for trial in candidate.trials)
        for trial in candidate.trials
        if trial.status == "stopped"
    ]


def _log_end(folder: SweepFolder, sweep: Sweep, trial: report.Outcome) -> None:
    who = f"{trial.name} ({describe(trial.values | {'seed': trial.seed})})"
    if trial.status == "failed":
        log.warning("%s failed: %s.", who, trial.error)
    elif trial.score is None:
        log.warning("%s", report.lacking(folder, trial.name, sweep.metric))
    else:
        how = "was stopped early" if trial.status == "stopped" else "is done"
        at = f"{trial.steps:,} steps, with {sweep.metric} {trial.score:.5g}"
        log.info("%s %s at %s.", who, how, at)
