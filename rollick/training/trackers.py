"""Sends a run to MLflow or Weights & Biases, from a thread. Their failures cost only a warning."""

import importlib.util
import itertools
import logging
import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from policies.errors import UsageError
from rollick.config.nested import dotted
from rollick.store import checkpoints
from rollick.system import paths

PROJECT = "rollick"
ID_TAG = "rollick.id"
PATIENCE_S = 120.0
RETRY_EVERY_S = 30.0
MOST_WAITING = 10_000
LONGEST_PARAMETER = 500
LONGEST_NAME = 220

Line = Mapping[str, Any]

log = logging.getLogger("rollick")


class Entry(Protocol):
    """One run in a tracker. Making it opens the entry of that id, or a new one."""

    def add(self, line: Line) -> None: ...

    def finish(self, files: list[Path], succeeded: bool) -> None: ...


class MlflowEntry:
    def __init__(self, run_id: str, name: str, settings: Mapping[str, Any]) -> None:
        import mlflow

        client = self._client = mlflow.MlflowClient()
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else client.create_experiment(title)
        known = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{run_id}'")
        run = known[0] if known else client.create_run(experiment, None, {ID_TAG: run_id}, name)
        self._id, self._entities = run.info.run_id, mlflow.entities
        client.update_run(self._id, "RUNNING")
        self._names: dict[str, str] = {}
        texts = {k: str(x)[:LONGEST_PARAMETER] for k, x in _renamed(dict(dotted(settings)), {})}
        new = [self._entities.Param(k, x) for k, x in texts.items() if k not in run.data.params]
        # MLflow never changes a parameter, so what a resume changed becomes a tag.
        changed = {key: x for key, x in texts.items() if run.data.params.get(key, x) != x}
        tags = [self._entities.RunTag(f"resumed.{key}", x) for key, x in changed.items()]
        client.log_batch(self._id, params=new, tags=tags)

    def add(self, line: Line) -> None:
        now, metric = int(1000 * time.time()), self._entities.Metric
        metrics = [metric(key, x, now, line["steps"]) for key, x in _renamed(line, self._names)]
        self._client.log_batch(self._id, metrics)

    def finish(self, files: list[Path], succeeded: bool) -> None:
        for file in files:
            self._client.log_artifact(self._id, str(file), "policy")
        self._client.set_terminated(self._id, "FINISHED" if succeeded else "FAILED")


def _renamed(values: Mapping[str, Any], names: dict[str, str]) -> list[tuple[str, Any]]:
    """Under names that MLflow takes, which are added to `names`. No two keys get the same."""
    for key in sorted(values.keys() - names.keys(), key=lambda k: (_mlflow_name(k) != k, k)):
        name, taken = _mlflow_name(key), set(names.values())
        options = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
        names[key] = next(option for option in options if option not in taken)
    return [(names[key], value) for key, value in values.items()]


def _mlflow_name(key: str) -> str:
    """A key of `info` may be any text. MLflow takes little punctuation, and only a plain path."""
    parts = re.sub(r"[^\w\-. /]", "_", key[:LONGEST_NAME]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


class WandbEntry:
    def __init__(self, run_id: str, name: str, settings: Mapping[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            id=run_id,
            resume="allow",
            name=os.environ.get("WANDB_NAME", name),
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, login_timeout=1),
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        # W&B's own step must rise, and a resume goes back to its checkpoint.
        self._run.define_metric("*", step_metric="steps")

    def add(self, line: Line) -> None:
        self._run.log(dict(line))

    def finish(self, files: list[Path], succeeded: bool) -> None:
        import wandb

        if files:
            artifact = wandb.Artifact(f"policy-{self._run.id}", "model")
            for file in files:
                artifact.add_file(str(file))
            self._run.log_artifact(artifact)
        self._run.finish(exit_code=int(not succeeded))


ENTRIES: dict[str, Callable[..., Entry]] = {"mlflow": MlflowEntry, "wandb": WandbEntry}


def refuse_missing(tracker: str | None) -> None:
    if tracker and not importlib.util.find_spec(tracker):
        raise UsageError(f"`tracker` is {tracker}: install Rollick with its `{tracker}` extra.")


class Tracker:
    """`run_id` is kept in the checkpoint, by which a resumed run finds its entry."""

    def __init__(
        self, kind: str, run_id: str | None, path: Path, settings: Mapping[str, Any]
    ) -> None:
        self.run_id, self._kind, self._path = run_id or uuid.uuid4().hex, kind, path
        self._open = lambda: ENTRIES[kind](self.run_id, path.name, settings)
        self._entry: Entry | None = None
        self._refused: set[str] = set()
        self._lines: queue.Queue[Line | None] = queue.Queue()
        self._finishing, self.succeeded, self._warned = threading.Event(), False, False
        self._thread = threading.Thread(target=self._send, name="tracker", daemon=True)
        self._thread.start()

    def report(self, line: Line) -> None:
        if self._lines.qsize() < MOST_WAITING:
            self._lines.put({key: value for key, value in line.items() if value is not None})

    def finish(self) -> None:
        self._lines.put(None)
        self._finishing.set()
        self._thread.join(PATIENCE_S)
        if self._thread.is_alive():
            self._warn(f"it did not finish within {PATIENCE_S:g} seconds")

    def _send(self) -> None:
        while (line := self._lines.get()) is not None and self._deliver(line):
            pass
        best = self._path / checkpoints.FOLDER / checkpoints.BEST
        files = [*checkpoints.listed(self._path)[:1], best, paths.config_path(self._path)]
        there = [file for file in files if file.exists()]
        self._attempt(lambda entry: entry.finish(there, self.succeeded))

    def _deliver(self, line: Line) -> bool:
        """A line that fails is tried again while the run goes on, and once more at its end."""
        while not (self._add(line, *line) or self._add_singly(line)):
            if self._finishing.is_set():
                return False
            self._finishing.wait(RETRY_EVERY_S)
        return True

    def _add(self, line: Line, *keys: str) -> bool:
        part = {key: line[key] for key in ("steps", *keys) if key not in self._refused}
        return self._attempt(lambda entry: entry.add(part))

    def _add_singly(self, line: Line) -> bool:
        """A key that the tracker refuses, while it takes the steps, is left out from then on."""
        for key in [key for key in line if key != "steps"]:
            if not self._add(line, key):
                if not self._add(line):
                    return False
                if not self._add(line, key):  # again, as the tracker may have just come back
                    self._refused.add(key)
        return True

    def _attempt(self, action: Callable[[Entry], None]) -> bool:
        try:
            self._entry = self._entry or self._open()
            action(self._entry)
        except Exception as error:
            self._warn(f"{type(error).__name__}: {str(error).strip()[:300]}")
            return False
        return True

    def _warn(self, why: str) -> None:
        if not self._warned:
            log.warning(
                "The tracker %s failed, and the run folder has everything: %s", self._kind, why
            )
        self._warned = True
