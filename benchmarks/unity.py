"""Rollick beside mlagents-learn: one trainer file, the stand-in for a build, and three seeds.

    python -m benchmarks.unity PACKAGES

PACKAGES is a folder with `mlagents.txt` installed. The stand-in notes each episode's return and
time, so both trainers are measured by the same clock. `steps/s` is from the first episode's end to
the last's, and `seconds` is the whole command. The return to reach is the lowest that one of
ML-Agents' seeds ends with. Run it with loopback only, as ML-Agents listens on all addresses.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import yaml

from tests.unity.builds import Game

TRAINER_FILE = Path(__file__).with_name("unity_trainer.yaml")
RECENT = 100
# It needs an alias that numpy has dropped. Its export and its status file need older libraries, and
# are left out.
MLAGENTS_LEARN = """
import numpy
numpy.float = float
from mlagents.trainers.learn import main
from mlagents.trainers.settings import SerializationSettings
from mlagents.trainers.torch_entities.model_serialization import ModelSerializer
SerializationSettings.convert_to_onnx = False
ModelSerializer.export_policy_model = lambda *_: None
from mlagents.trainers.training_status import GlobalTrainingStatus
GlobalTrainingStatus.save_state = lambda *_: None
main()
"""


class Result(NamedTuple):
    """`returns` are means over the `RECENT` episodes before each of `steps`."""

    steps: np.ndarray
    returns: np.ndarray
    steps_per_s: float
    seconds: float

    def steps_to(self, target: float) -> float:
        reached = self.steps[self.returns >= target]
        return float(reached[0]) if len(reached) else np.inf


def run(trainer: str, packages: Path, seed: int) -> Result:
    given = yaml.safe_load(TRAINER_FILE.read_text())
    with tempfile.TemporaryDirectory() as name:
        game, file = Game(Path(name), packages), Path(name, "trainer.yaml")
        given["env_settings"] = {"seed": seed, "env_args": game.arguments("reachers")}
        file.write_text(yaml.safe_dump(given))
        if trainer == "rollick":
            command = ["-m", "rollick", "train", str(file), "--env", game.env]
            imported = Path(__file__).parents[1]
        else:
            command = ["-c", MLAGENTS_LEARN, str(file), "--env", str(game.executable)]
            imported = packages
        environment, began = os.environ | {"PYTHONPATH": str(imported)}, time.monotonic()
        ended = subprocess.run(
            [sys.executable, *command], cwd=name, env=environment, capture_output=True, text=True
        )
        seconds = time.monotonic() - began
        if ended.returncode:
            sys.exit(f"{trainer} failed:\n{ended.stdout}{ended.stderr}")
        episodes = np.array(game.reported("episode"))
    # Rollick looks at the scene in a build of its own first, and plays on after `max_steps`.
    _, times, lengths, returns = episodes[episodes[:, 0] == episodes[-1, 0]].T
    steps = np.cumsum(lengths)
    steps = steps[steps <= given["behaviors"]["Reacher"]["max_steps"]]
    means = np.convolve(returns[: len(steps)], np.ones(RECENT) / RECENT, "valid")
    speed = (steps[-1] - steps[0]) / (times[len(steps) - 1] - times[0])
    return Result(steps[RECENT - 1 :], means, speed, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    results: dict[str, list[Result]] = {"mlagents-learn": [], "rollick": []}
    for seed in given.seeds:
        for trainer, own in results.items():
            own.append(run(trainer, given.packages.absolute(), seed))
    target = min(one.returns[-1] for one in results["mlagents-learn"])
    print(f"| Trainer | Seed | Last return | Steps to {target:.3f} | Steps/s | Seconds |")
    print("|---|---|---|---|---|---|")
    for trainer, own in results.items():
        for seed, one in zip(given.seeds, own, strict=True):
            figures = f"{one.steps_to(target):,.0f} | {one.steps_per_s:,.0f} | {one.seconds:.1f}"
            print(f"| {trainer} | {seed} | {one.returns[-1]:.3f} | {figures} |")
    theirs, ours = (fmean(one.steps_per_s for one in own) for own in results.values())
    print(f"Rollick takes {ours / theirs:.1f} times as many steps a second.")


if __name__ == "__main__":
    main()
