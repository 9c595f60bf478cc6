"""Services to test, and policies whose choices are known."""

import contextlib
import dataclasses
import http.client
import json
import os
import re
import subprocess

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from starlette.testclient import TestClient

import rollick
from policies.model import to_arrays
from rollick.agent import restore_model
from rollick.demos import service_files
from rollick.demos.importing import import_table
from rollick.serving.app import make_app
from rollick.serving.messages import Act
from rollick.serving.options import Options
from rollick.serving.service import Service
from rollick.store import checkpoints
from tests.helpers import ROLLICK, ROOT, train, wait_for

RULES = f"{ROOT}/tests/rules.py"
JSON = {"Content-Type": "application/json"}


class Client(TestClient):
    """Calls the application in this process."""

    def __init__(self, run, token=None, **options):
        named = {key: str(x) if isinstance(x, os.PathLike) else x for key, x in options.items()}
        self.service = Service(Options(run=str(run), **{"seed": 0} | named))
        super().__init__(make_app(self.service, token), "http://127.0.0.1:8000")

    def send_json(self, path, **body):
        """Unlike `post`, it sends NaN too."""
        return self.post(path, content=json.dumps(body, default=np.ndarray.tolist), headers=JSON)

    def act(self, observation, **more):
        response = self.send_json("/act", observation=observation, **more)
        assert response.status_code == 200, response.text
        return response.json()

    def decide(self, observation, **more):
        """As `act`, and quicker without HTTP."""
        return self.service.answer([self.service.read(Act(observation=observation, **more))])[0]

    def pay(self, answer, reward, **more):
        response = self.send_json("/reward", id=answer["id"], reward=reward, **more)
        assert response.status_code == 200, response.text

    def refusal(self, path="/act", **body):
        response = self.send_json(path, **body)
        return response.status_code, response.json()["field"], response.json()["error"]


def logged(folder):
    return [entry for path in service_files.listed(folder) for entry in service_files.entries(path)]


def with_scores(run, scores):
    """Adds a checkpoint whose logits or Q-values are `scores`, whatever it observes."""
    checkpoint = checkpoints.latest(run)
    model = restore_model(checkpoint)
    (policy,) = model.policies.values()
    policy.head.last.weight.zero_()
    policy.head.last.bias.zero_()[: len(scores)] = torch.tensor(scores)
    learner = checkpoint.learner | {"model": to_arrays(model)}
    learner["steps"] += 1
    checkpoints.save(run, dataclasses.replace(checkpoint, learner=learner), best=False)
    return run


def run_of(folder, actions, probabilities=None, algo="ppo", **settings):
    """It observes three numbers that are uniform from -1 to 1."""

    class Noise(gymnasium.Env):
        observation_space, action_space = spaces.Box(-1, 1, (3,)), actions

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.np_random.uniform(-1, 1, 3).astype(np.float32), {}

        def step(self, action):
            return self.reset()[0], 1.0, self.np_random.random() < 0.2, False, {}

    train(folder, algo, Noise, **settings)
    return with_scores(folder, np.log(probabilities).tolist()) if probabilities else folder


def table_run(folder, rows, **columns):
    """`rows` are the lines of a CSV file with the column `profit`. Its data are `table.data`."""
    folder.mkdir(exist_ok=True)
    (folder / "table.csv").write_text("\n".join(rows))
    options = dict.fromkeys(["episode", "ends", "terminated", "time", "mask", "propensity"])
    options |= {"categories": None, "continuous": None, "decimal_comma": False, "reward": "profit"}
    data = str(folder / "table.data")
    import_table(table=str(folder / "table.csv"), out=data, **options | columns)
    settings = {"data": data, "model.hidden": [8], "threads": 1, "held_out": 0}
    rollick.train("bc", steps=2, workers=0, out=folder / "run", settings=settings)
    return folder / "run"


def shop_run(folder, seasons=("summer", "winter")):
    """`stock` has the mean 2 and the deviation 1. It orders a box, a pallet or nothing."""
    orders = "box", "nothing", "pallet"
    rows = [f"{n},{s},{o},1" for n in (1, 3) for s in seasons for o in orders] * 4
    header = "stock,season,order,profit"
    return table_run(folder, [header, *rows], observation="stock,season", action="order")


@contextlib.contextmanager
def serving(folder, *arguments, env=None):
    """`rollick serve` on a free port. Gives its process and that port."""
    said = folder / "said"
    command = [*ROLLICK, "serve", *map(str, arguments), "--port", "0"]
    environment = os.environ | (env or {})
    with said.open("w") as file, subprocess.Popen(command, stderr=file, env=environment) as process:

        def port():
            assert process.poll() is None, said.read_text()
            return re.search(r"on http://\S+:(\d+)\.", said.read_text())

        try:
            yield process, int(wait_for(port)[1])
        finally:
            process.kill()


def post(port, path, headers=JSON, **body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as line:
        line.request("POST", path, json.dumps(body), headers)
        response = line.getresponse()
        return response.status, json.loads(response.read())
