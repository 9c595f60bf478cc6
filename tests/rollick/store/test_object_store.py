"""Runs and files at URLs."""

import io
import json
import shutil
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollick
from rollick.store import checkpoints, lease, object_store, pieces, places, uploads
from rollick.store.folder import RunFolder
from rollick.store.object_store import StoredFolder, StoreError, parse_url
from rollick.tools.plot import curves
from tests.helpers import assert_same, cli, metrics, parts, rounds, small, train, wait_for

ENV = "CartPole-v1"


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(uploads, "RETRY_EVERY_S", 0.05)
    monkeypatch.setattr(uploads, "LOOK_EVERY_S", 0.02)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.2)
    monkeypatch.setattr(object_store, "RETRY_FOR_S", 0.3)


def follow(url, callback, algo="ppo", steps=200_000, **settings):
    values = small(algo, checkpoint_every_steps=48, **settings)
    return rollick.train(
        algo, ENV, steps=steps, workers=0, out=url, settings=values, callback=callback
    )


@pytest.mark.parametrize("key", ["night", "a b/ü #1?x=%20"])
def test_a_run_at_a_url_equals_one_in_a_folder_also_after_a_resume(s3, tmp_path, key):
    url, settings = s3.url(key), {"checkpoint_every_steps": 48, "save_replay": True}
    s3.write(f"{key}/notes.txt", b"mine")
    s3.write(f"{key}-other/checkpoints/best.msgpack", b"another run's")
    for out in (url, tmp_path / "local"):
        assert train(out, "dqn", ENV, 240, **settings).out == out
        assert rollick.resume(out, steps=480).out == out
    copy = s3.download(key, tmp_path / "copy")
    ours, theirs = (
        sorted(one.name for one in run.rglob("[a-df-z]*")) for run in (copy, tmp_path / "local")
    )
    assert ours == sorted([*theirs, "notes.txt"]) and not list(copy.glob(".*"))
    assert len(list(copy.glob("events.*"))) == 2
    assert_same(*(checkpoints.latest(run).learner["model"] for run in (copy, tmp_path / "local")))
    assert metrics(copy)[0]["steps"] <= 48 and metrics(copy)[-1]["steps"] >= 480
    assert not (tmp_path / "s3:").exists() and not (tmp_path / "runs").exists()


def test_every_command_takes_urls(s3, tmp_path):
    url, demos = s3.url("runs/a"), s3.url("demos.msgpack")
    train(url, "ppo", ENV, 480)
    copy = s3.download("runs/a", tmp_path / "copy")
    wanted = rollick.evaluate(copy, 2)
    for run in (url, f"{url}/", Path(url), f"{url}/checkpoints/{checkpoints.listed(copy)[0].name}"):
        assert rollick.evaluate(run, 2) == wanted
    assert rollick.evaluate(url, 2, best=True) == rollick.evaluate(copy, 2, best=True)
    assert rollick.record(url, 2, demos) == wanted
    train(s3.url("runs/b"), "bc", ENV, bc__demos=demos, start_from=url)
    stored = checkpoints.latest(s3.download("runs/b", tmp_path / "b")).settings
    assert (stored["bc"]["demos"], stored["start_from"]) == (demos, url)
    assert rollick.resume(s3.url("runs/b"), steps=200).metrics["steps"] >= 200
    assert len(curves([s3.url("runs")], "steps", "updates")) == 2
    done = cli("plot", url, "--out", s3.url("curve.png"))
    assert done.stdout == f"Wrote {s3.url('curve.png')}\n"
    assert s3.read("curve.png").startswith(b"\x89PNG")
    with rollick.DemoWriter(s3.url("mine"), ENV) as writer:
        writer.add_episode(np.zeros((2, 4)), [0, 1])
    assert train(tmp_path / "c", "bc", ENV, bc__demos=s3.url("mine")).metrics["updates"]
    assert not [key for key in s3.names() if "partial" in key or "lease" in key]


def test_a_loop_of_ones_own_saves_to_a_url_again_and_again(s3, tmp_path):
    worker, learner = parts("ppo", ENV)
    for _ in range(2):
        rounds(worker, learner, 2)
        assert rollick.save(learner, s3.url("loop")) == s3.url("loop")
    copy = s3.download("loop", tmp_path / "copy")
    steps = [line["steps"] for line in metrics(copy)]
    assert len(set(steps)) == len(steps) == 4 and steps[-1] == learner.steps
    with pytest.raises(rollick.UsageError, match=f"{s3.url('loop')} already holds a run"):
        rollick.save(parts("ppo", ENV)[1], s3.url("loop"))


@pytest.mark.parametrize("stop_return", [None, 5])
def test_a_finished_command_can_be_repeated(s3, stop_return):
    settings = small("ppo", stop_return=stop_return, envs_per_worker=16, lr=1e-9)
    given = {"steps": 6000, "workers": 0, "out": s3.url("run"), "settings": settings}
    first = rollick.train("ppo", ENV, resume=True, **given)
    stored = {key: s3.read(key) for key in s3.names()}
    second = rollick.train("ppo", ENV, resume=True, **given)
    assert first.reason == second.reason == ("stop_return" if stop_return else "steps")
    assert {key: s3.read(key) for key in s3.names()} == stored


def test_mistakes_name_the_url_and_leave_nothing(s3, monkeypatch):
    url = s3.url("run")
    mistakes = {
        f"There is no run folder {url}": lambda: rollick.resume(url),
        f"{url} holds no checkpoint": lambda: rollick.load(url),
        f"There is no file {url}": lambda: train("bc", "bc", ENV, bc__demos=url),
        "There is no bucket s3://absent": lambda: train("s3://absent/run", "ppo", ENV),
        "ftp://x/y is no URL of an object store": lambda: train("ftp://x/y", "ppo", ENV),
        "Nowhere-v0": lambda: train(url, "ppo", "Nowhere-v0"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(rollick.UsageError, match=message):
            mistake()
    assert not s3.names()
    train(url, "ppo", ENV)
    with pytest.raises(rollick.UsageError, match=f"{url} already holds a run"):
        train(url, "ppo", ENV)
    with pytest.raises(rollick.UsageError, match=f"{url}/config.yaml exists already"):
        rollick.record(url, 1, f"{url}/config.yaml")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(rollick.UsageError, match="no AWS credentials"):
        rollick.load(url)


def test_training_goes_on_while_an_upload_hangs(s3, tmp_path):
    hanging, released, lines = threading.Event(), threading.Event(), []

    def hang(method, path):
        if method == "PUT" and "step-" in path:
            hanging.set()
            released.wait()

    def listen(line):
        if hanging.is_set():
            lines.append(line)
        if lines and line["steps"] > lines[0]["steps"] + 500:
            released.set()
            return True

    s3.before = hang
    last = follow(s3.url("run"), listen).metrics
    assert checkpoints.latest(s3.download("run", tmp_path)).learner["steps"] == last["steps"]


def test_after_every_request_the_store_holds_a_run_that_resumes(s3, tmp_path, monkeypatch):
    copies, save = [], checkpoints.msgpack_files.save

    def save_slowly(*arguments):
        save(*arguments)
        time.sleep(0 if len(copies) > 8 else 0.1)  # the uploader looks between a save's files

    monkeypatch.setattr(checkpoints.msgpack_files, "save", save_slowly)
    monkeypatch.setattr(uploads, "PIECE_BYTES", 2000)

    def copy(method, path):
        if method in ("PUT", "POST", "DELETE") and ".lease" not in path:
            copies.append(s3.download("run", tmp_path / str(len(copies))))

    s3.after = copy
    follow(s3.url("run"), lambda line: len(copies) > 25, "dqn", save_replay=True)
    steps = []
    for run in copies:
        if steps or checkpoints.listed(run):
            steps.append(checkpoints.read(checkpoints.listed(run)[0]).learner["steps"])
            assert steps[-1] in [line["steps"] for line in metrics(run)]
            assert checkpoints.best(run) and (run / "config.yaml").exists()
    assert steps == sorted(steps) and len(set(steps)) > 1
    assert len(checkpoints.listed(copies[-1])) == checkpoints.KEPT


def test_a_large_upload_that_breaks_off_leaves_the_old_file(s3, tmp_path):
    folder, large = StoredFolder(parse_url(s3.url("run"))), np.random.default_rng(0).bytes(12 << 20)
    (path := tmp_path / "large").write_bytes(large)
    folder.write("replay", b"old")
    parts_seen = []
    s3.before = lambda method, path: method == "PUT" and (parts_seen.append(1) or parts_seen[1:])
    with path.open("rb") as file, pytest.raises(StoreError):
        folder.upload("replay", file)
    assert s3.read("run/replay") == b"old"
    s3.before = lambda method, path: False
    with path.open("rb") as file:
        folder.upload("replay", file)
    folder.download("replay", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == large


def test_a_store_that_is_away_costs_one_warning_and_no_data(s3, tmp_path, caplog):
    caplog.set_level("INFO", "rollick")
    stages = [
        (lambda: s3.names("run/checkpoints/step"), s3.stop),
        (lambda: "will catch up" in caplog.text, s3.start),
        (lambda: "up to date again" in caplog.text, lambda: None),
    ]

    def listen(line):
        if stages and stages[0][0]():
            stages.pop(0)[1]()
        return not stages

    last = follow(s3.url("run"), listen).metrics
    assert caplog.text.count("will catch up") == 1
    copy = s3.download("run", tmp_path / "copy")
    assert checkpoints.latest(copy).learner["steps"] == last["steps"]
    assert {line["steps"] // 48 for line in metrics(copy)} == set(range(last["steps"] // 48 + 1))


def test_a_run_that_cannot_be_uploaded_is_kept_here(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PATIENCE_S", 0)

    def listen(line):
        s3.before = lambda method, path: ".lease" not in path

    with pytest.raises(rollick.RunError, match="All of it is kept in") as caught:
        follow(s3.url("run"), listen, steps=240)
    (kept,) = tmp_path.glob("runs/*/run")
    assert str(kept) in str(caught.value)
    assert rollick.resume(kept, steps=288).metrics["steps"] >= 288


def test_files_that_vanish_from_the_copy_stay_in_the_store(s3, tmp_path):
    train(tmp_path / "copy", "ppo", ENV, 240, checkpoint_every_steps=48)
    folder = StoredFolder(parse_url(s3.url("run")))
    (local := tmp_path / "local").mkdir()
    uploader = uploads.Uploader(local, folder, held := lease.Lease(folder))
    shutil.copytree(tmp_path / "copy", local, dirs_exist_ok=True)
    wait_for(lambda: len(s3.names("run/checkpoints/")) == 4)
    shutil.rmtree(local / "checkpoints")
    uploader.finish()
    held.release()
    assert len(s3.names("run/checkpoints/")) == 4


def test_a_second_driver_is_refused_while_the_first_lives(s3):
    def listen(line):
        wait_for(lambda: s3.names("run/config"))
        with pytest.raises(rollick.UsageError, match="Another process is training in s3://"):
            rollick.resume(s3.url("run"))
        return True

    assert follow(s3.url("run"), listen).reason == "callback"


@pytest.mark.parametrize("conditional", [True, False])
def test_of_drivers_that_wait_for_a_dead_one_exactly_one_gets_the_lease(
    conditional, s3, monkeypatch
):
    s3.conditional = conditional
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.2 if conditional else 1)
    monkeypatch.setattr(lease, "LASTS_S", 4)
    folder = StoredFolder(parse_url(s3.url("run")))
    began = time.monotonic()
    s3.write("run/.lease", b'{"version": 1, "host": "gone", "pid": 1, "token": "t", "writes": 9}')
    with ThreadPoolExecutor() as pool:
        tries = [pool.submit(lease.Lease, folder) for _ in range(4)]
    (winner,) = [one.result() for one in tries if not one.exception()]
    assert time.monotonic() - began >= 3  # the store's clock counts whole seconds
    assert all("Another process" in str(one.exception()) for one in tries if one.exception())
    winner.release()
    assert not s3.names()


def test_a_driver_that_lost_its_lease_stops_and_writes_nothing_more(s3):
    taken = []

    def listen(line):
        if not taken and s3.names("run/checkpoints/step"):
            s3.write("run/.lease", json.dumps({"token": "another's"}).encode())
            time.sleep(10 * lease.RENEW_EVERY_S)
            taken.append({key: s3.read(key) for key in s3.names()})

    with pytest.raises(rollick.RunError, match="has taken over s3://"):
        follow(s3.url("run"), listen)
    assert taken == [{key: s3.read(key) for key in s3.names()}]


def test_a_renewal_whose_answer_is_lost_does_not_cost_the_lease(s3):
    held, dropped = lease.Lease(StoredFolder(parse_url(s3.url("run")))), []
    s3.after = lambda method, path: method == "PUT" and not dropped and not dropped.append(1)
    wait_for(lambda: json.loads(s3.read("run/.lease"))["writes"] > 6)
    held.confirm()
    held.release()
    assert dropped and not s3.names()


def line_at(steps):
    return {"steps": steps, "time_s": float(steps)} | {f"info_{i}": i / 7 for i in range(20)}


def test_a_long_run_sends_what_is_new_and_every_reader_gets_it_all(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PIECE_BYTES", 1000)
    monkeypatch.setattr(uploads, "METRICS_EVERY_S", 0)
    with places.run_to_write(s3.url("run"), exists=False) as place:
        folder = RunFolder(place, {"algo": "ppo"})
        for steps in range(1, 21):
            before = s3.received["metrics"]
            folder.report(line_at(steps))
            wait_for(lambda before=before: s3.received["metrics"] > before)
        wanted = (place.path / "metrics.jsonl").read_bytes()
        wait_for(lambda: s3.read_metrics("run") == wanted)
        assert s3.received["metrics"] < 2 * len(wanted)
        with places.metrics_to_read(s3.url("run")) as copy:
            assert len(list(copy.glob("metrics.jsonl.*"))) > 5
            assert pieces.read_metrics(copy) == wanted
    assert s3.names("run/metrics") == [".jsonl"] and s3.read("run/metrics.jsonl") == wanted
    copy = s3.download("run", tmp_path / "copy")
    assert s3.received["events"] < 3 * sum(one.stat().st_size for one in copy.glob("events.*"))
    shown = EventAccumulator(str(copy)).Reload().Scalars("time_s")
    assert [one.step for one in shown] == list(range(1, 21))


@pytest.mark.parametrize("at_url", [True, False], ids=["at its URL", "copied to a disk"])
def test_a_resume_cuts_a_chain_of_pieces_in_little_memory(at_url, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "BLOCK_BYTES", 2**16)
    lines = [(json.dumps(line_at(steps)) + "\n").encode() for steps in range(1, 4001)]
    (tmp_path / "run").mkdir()
    for first, last in (0, 3970), (3970, 3980), (3980, 3990), (3990, 4000):
        name = pieces.name_of("metrics.jsonl", sum(map(len, lines[:first])))
        s3.write(f"run/{name}", content := b"".join(lines[first:last]))
        (tmp_path / "run" / name).write_bytes(content)
    s3.received.clear()
    with places.run_to_write(s3.url("run") if at_url else "run", exists=True) as place:
        folder = RunFolder(place, {"algo": "ppo"})
        folder.rewind(3975, 3975.0)
        tracemalloc.start()
        folder.report(line_at(3976))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    run = s3.download("run", tmp_path / "copy") if at_url else tmp_path / "run"
    assert (run / "metrics.jsonl").read_bytes() == (wanted := b"".join(lines[:3976]))
    assert (run / "metrics.superseded.jsonl").read_bytes() == b"".join(lines[3975:])
    assert not list(run.glob("metrics.jsonl.*"))
    assert s3.received["metrics"] < len(wanted) / 50
    assert at_url or peak < len(wanted) / 4  # the server's memory would count too


def test_a_replay_that_the_run_discards_leaves_the_store(s3):
    train(url := s3.url("run"), "dqn", ENV, 48, save_replay=True)
    assert s3.names("run/checkpoints/replay")
    with places.run_to_write(url, exists=True) as place:
        (place.path / "checkpoints/replay.msgpack").unlink()
    assert not s3.names("run/checkpoints/replay")


def test_an_upload_may_take_longer_than_a_silence(s3, monkeypatch):
    monkeypatch.setattr(object_store, "SILENCE_S", 0.5)
    folder = StoredFolder(parse_url(s3.url("run")))
    s3.before = lambda method, path: time.sleep(1)
    folder.upload("large", io.BytesIO(content := bytes(2**20)), end=len(content))
    with pytest.raises(StoreError):  # a store that hangs is still noticed
        folder.write("small", b"")
    s3.before = lambda method, path: False
    assert s3.read("run/large") == content


@pytest.mark.parametrize("failing", ["HEAD", "PUT"])
def test_the_start_of_a_run_waits_for_a_busy_store(failing, s3, caplog):
    s3.before = lambda method, path: method == failing and "Trying again" not in caplog.text
    with places.run_to_write(s3.url("run"), exists=False) as place:
        (place.path / "config.yaml").write_text("algo: ppo")
    assert s3.names() == ["run/config.yaml"] and caplog.text.count("Trying again for 300") == 1


def test_a_store_may_allow_one_write_a_second_for_a_key(s3, monkeypatch):
    monkeypatch.setattr(object_store, "RETRY_FOR_S", 15)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 5)
    written = {}

    def too_soon(method, path):
        if method == "PUT" and time.monotonic() < written.get(path, 0) + 1:
            return 429
        written[path] = time.monotonic()

    folder = StoredFolder(parse_url(s3.url("run")))
    s3.before = too_soon
    lease.Lease(folder).release()
    assert not s3.names()
