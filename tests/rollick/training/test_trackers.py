"""MLflow with a local store, and W&B offline."""

import json
import threading

import pytest

import rollick
from rollick.store import checkpoints
from rollick.training import trackers
from tests.helpers import metrics, train


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    import mlflow

    return mlflow


def test_mlflow_gets_settings_metrics_and_the_policy_in_one_entry(mlflow, tmp_path, caplog):
    run = tmp_path / "night"
    train(run, "ppo", "CartPole-v1", tracker="mlflow", lr=0.01)
    rollick.resume(run, steps=200, settings={"lr": 0.02})
    client = mlflow.MlflowClient()
    (entry,) = client.search_runs([client.get_experiment_by_name("rollick").experiment_id])
    assert (entry.info.run_name, entry.info.status) == ("night", "FINISHED")
    assert (entry.data.params["lr"], entry.data.tags["resumed.lr"]) == ("0.01", "0.02")
    sent = client.get_metric_history(entry.info.run_id, "updates")
    assert {(one.step, one.value) for one in sent} == {
        (line["steps"], line["updates"]) for line in metrics(run)
    }
    name = f"policy/{checkpoints.listed(run)[0].name}"
    policy = client.download_artifacts(entry.info.run_id, name, str(tmp_path))
    assert rollick.evaluate(policy, 2) == rollick.evaluate(run, 2)
    assert "The tracker" not in caplog.text


def test_mlflow_gets_every_key_under_a_name_of_its_own(mlflow, tmp_path, caplog):
    keys = ["a//b", "a/./b", "a/_/b", "../up", "end/", "x:y", "x_y", "x?y", "k" * 300, "k" * 301]
    tracker = trackers.Tracker("mlflow", None, tmp_path, {"env_args": {"a//b": 1}})
    tracker.report({"steps": 100} | {key: float(place) for place, key in enumerate(keys)})
    tracker.finish()
    (entry,) = mlflow.search_runs(experiment_names=["rollick"], output_format="list")
    assert sorted(entry.data.metrics.values()) == [*range(len(keys)), 100]
    assert entry.data.metrics["x_y"] == keys.index("x_y") and "The tracker" not in caplog.text


def test_a_key_that_a_tracker_refuses_holds_up_no_other(tmp_path, monkeypatch):
    class Choosy:
        def __init__(self, *args):
            self.finish = lambda *args: None

        def add(self, line):
            assert "bad" not in line
            sent.extend((line["steps"], key) for key in line if key != "steps")

    sent = []
    monkeypatch.setitem(trackers.ENTRIES, "mlflow", Choosy)
    tracker = trackers.Tracker("mlflow", None, tmp_path, {})
    for steps in 1, 2:
        tracker.report({"steps": steps, "a": 0, "bad": 0, "b": 0})
    tracker.finish()
    assert sent == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]


def test_wandb_gets_them_too(tmp_path, monkeypatch, caplog):
    variables = {"MODE": "offline", "DIR": str(tmp_path), "ERROR_REPORTING": "false"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    run = tmp_path / "night"
    try:
        train(run, "ppo", "CartPole-v1", tracker="wandb")
        rollick.resume(run, steps=200)
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {one.name for one in files} == {
        f"run-{checkpoints.latest(run).counters['tracker_id']}.wandb"
    }
    records = [Record.FromString(one) for file in files for one in records_in(file.read_bytes())]
    items = [item for one in records for item in one.history.item]
    steps = [json.loads(i.value_json) for i in items if "steps" in (i.key, *i.nested_key)]
    assert steps == [line["steps"] for line in metrics(run)]
    assert any("envs_per_worker" in str(one.config) for one in records)
    saved = [entry.path for one in records for entry in one.artifact.manifest.contents]
    assert checkpoints.listed(run)[0].name in saved and "The tracker" not in caplog.text


def records_in(content):
    """LevelDB's log format, after a header of seven bytes: blocks of 32 kB, with pieces in them."""
    at, record = 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield record
            record = b""


def test_a_tracker_that_fails_costs_one_warning(mlflow, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://here")
    assert train(tmp_path / "run", "ppo", "CartPole-v1", tracker="mlflow").reason == "steps"
    assert caplog.text.count("The tracker mlflow failed") == 1


def test_a_tracker_that_hangs_holds_up_nothing(tmp_path, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setitem(trackers.ENTRIES, "mlflow", lambda *args: released.wait())
    monkeypatch.setattr(trackers, "PATIENCE_S", 0.1)
    assert train(tmp_path, "ppo", "CartPole-v1", tracker="mlflow").reason == "steps"
    assert "did not finish within" in caplog.text
    released.set()
