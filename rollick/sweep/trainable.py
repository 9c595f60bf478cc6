"""The actor in which Ray Tune runs trials, one after another."""

import logging
import os
import socket
from pathlib import Path
from typing import Any

from ray import tune

from rollick.code import shipping
from rollick.runtime import private
from rollick.runtime.cluster import OWN_RAY, hide_gpus_of_others, leave_ending_to_ray
from rollick.runtime.placement import session_folder
from rollick.sweep import manifest, search
from rollick.sweep.folder import SweepFolder
from rollick.sweep.schema import Range
from rollick.sweep.trial_run import Assignment, Check, Order, TrialRun
from rollick.system.process import import_torch, keep_freed_memory

# A step of Tune's returns after this long at the latest, so that the trial can be told to end.
STEP_S = 1.0

TrainingResult = private.find("ray.train._internal.session._TrainingResult")


class Trial(tune.Trainable):  # type: ignore[misc]
    """Its state is its run folder. So a checkpoint of Tune's only names the trial that made it,
    and Tune needs no storage that the nodes share.
    """

    def setup(
        self,
        config: dict[str, Any],
        assignment: Assignment,
        ranges: dict[str, Range],
        bundle: shipping.Bundle,
    ) -> None:
        leave_ending_to_ray()
        self._assignment, self._ranges = assignment, ranges
        self._run: TrialRun | None = None
        self._donor: str | None = None
        os.chdir(bundle.folder if bundle.folder.is_dir() else os.environ["TUNE_ORIG_WORKING_DIR"])
        shipping.unbundle(bundle, session_folder())
        self._folder = Path.cwd()
        logging.getLogger("rollick").setLevel(logging.WARNING)
        logging.getLogger("ray.tune").setLevel(logging.WARNING)
        if OWN_RAY not in os.environ:
            hide_gpus_of_others()
        import_torch()
        keep_freed_memory()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.end("interrupt")
        self._donor = None
        os.chdir(self._folder)  # Tune has changed to a folder of its own
        return True

    def step(self) -> dict[str, Any]:
        assignment, name = self._assignment, self.trial_name
        if not self._run:
            folder = SweepFolder(assignment.out)
            if not folder.url and not manifest.is_shared(folder, assignment.token):
                return {"done": True, "unshared": socket.gethostname()}
            values = assignment.values[name]
            if assignment.population:
                values = search.from_tune(self._ranges, self.config)
            self._run, self._donor = TrialRun(assignment, name, values, self._donor), None
        event = self._run.advance(STEP_S)
        if isinstance(event, Check):
            if assignment.population:
                self.end("interrupt")  # its round has ended already
            return {"trial": name, search.ROUND: event.round, search.SCORE: event.score}
        return {"trial": name, "done": bool(event), "status": event}

    def end(self, order: Order) -> None:
        if self._run:
            self._run.end(order)
            self._run = None

    def cleanup(self) -> None:
        self.end("interrupt")

    def save(self, checkpoint_dir: str | None = None) -> Any:
        checkpoint = tune.Checkpoint.from_directory(self.logdir)
        return TrainingResult(checkpoint=checkpoint, metrics={"trial": self.trial_name})

    def restore(self, checkpoint_path: Any) -> None:
        if (origin := checkpoint_path.metrics["trial"]) != self.trial_name:
            self._donor = origin
