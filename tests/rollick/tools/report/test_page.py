"""The report's numbers are right, its page is inert, and every kind of run gets one."""

import json
import lzma
import shutil
import subprocess
import sys
import tracemalloc
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
from gymnasium import spaces

import rollick
from rollick import UsageError
from rollick.tools.report import played, watching
from rollick.tools.report.command import as_data, report
from tests import faults
from tests.envs import Counter, Crowd, Strict
from tests.helpers import ENVS, ROOT, cli, small, train

FAULTS = "tests.faults"
QUICK = {"envs_per_worker": 8, "unroll": 16, "minibatch": 128, "lr": 0.01}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def reported(run, folder, episodes=6, **options):
    """The data, as it would be printed, and the page, which loads and runs nothing."""
    found = report(str(run), str(folder / "report.html"), episodes=episodes, **options)
    page = Page(folder / "report.html")
    assert not page.tags & {"script", "img", "link", "iframe", "object", "image", "use"}
    assert not [x for x in page.attributes if x[0] in ("src", "href") and x[1] != "#checks"]
    assert not [x for x in page.attributes if x[0] == "points" and set(x[1]) - set("0123456789., ")]
    assert "url(" not in page.text and "@import" not in page.text
    return json.loads(json.dumps(as_data(found), allow_nan=False)), page


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sign"), "ppo", f"{FAULTS}:Sign", 3000, **QUICK).out


def test_its_numbers_are_those_of_eval_and_of_the_task(solved, tmp_path):
    data, page = reported(solved, tmp_path, 100, rules=[f"{FAULTS}:sign"])
    policy, rule, random = data["scores"]
    for score, player in (policy, solved), (random, "random"):
        result = rollick.evaluate(player, 100, env=f"{FAULTS}:Sign")
        assert score["returns"]["mean"] == pytest.approx(result["return_mean"])
    assert rule["returns"]["mean"] == 2 and rule["info"]["steps"]["mean"] == 2
    assert random["lead"]["mean"] == pytest.approx(
        policy["returns"]["mean"] - result["return_mean"]
    )
    assert "random play: " in page.text and f"{FAULTS}:sign: 2" in page.text  # beside the curve

    (action,) = data["actions"]
    assert action["labels"] == ["0", "1"] and action["shares"] == pytest.approx([0.5] * 2, abs=0.1)
    (inputs,) = data["dependence"].values()
    assert (
        inputs[0]["name"] == "observation[1]"
        and inputs[0]["share"] > 0.8 > 0.2 > inputs[1]["share"]
    )
    series = {one["name"]: one["values"] for one in data["episode"]["series"]}
    assert series["action"] == [int(x > 0) for x in series["observation[1]"]]
    assert series["reward"] == [1, 1]


def test_actions_are_in_the_environments_units(tmp_path):
    (tmp_path / "rule.py").write_text("def policy(obs, mask):\n    return [1.3]\n")
    run = train(tmp_path / "run", "ppo", f"{FAULTS}:Throttle", 2000, **QUICK).out
    (action,) = reported(run, tmp_path, rules=[f"{tmp_path}/rule.py:policy"])[0]["actions"]
    assert action["bounds"] == action["span"] == [0, 5] and action["at_bounds"] == [0, 1]
    assert action["shares"][-1] == 1 and action["other"][int(1.3 / 5 * 40)] == 1
    assert action["quantiles"] == [5] * 3 and action["other_median"] == pytest.approx(1.3)


def test_a_narrow_range_is_drawn_close_up_and_a_rule_keeps_its_own_scale(tmp_path):
    (tmp_path / "rule.py").write_text("def policy(obs, mask):\n    return [10]\n")
    run = train(tmp_path / "run", "ppo", f"{FAULTS}:Dose", action_range=[20, 40]).out
    data, _ = reported(run, tmp_path, 30, rules=[f"{tmp_path}/rule.py:policy"])
    (action,) = data["actions"]
    assert action["bounds"] == [0, 1000] and action["other_median"] == pytest.approx(10, abs=1e-3)
    assert action["span"][1] < 100 and 15 < action["quantiles"][1] < 45
    assert data["scores"][-1]["returns"]["mean"] < -60  # random play has the whole bounds


@pytest.mark.parametrize(
    ("task", "settings", "name"),
    [
        ("Cue", {"model__memory": "gru"}, "its memory of earlier steps"),
        ("Corner", {"lr": 0.002, "epochs": 2}, "observation, bottom right"),
    ],
)
def test_memory_and_a_part_of_a_picture_can_be_what_counts(task, settings, name, tmp_path):
    run = train(tmp_path / "run", "ppo", f"{FAULTS}:{task}", 1500, **QUICK | settings).out
    (inputs,) = reported(run, tmp_path, 60)[0]["dependence"].values()
    assert {one["name"]: one["share"] for one in inputs}[name] > 0.3
    assert inputs[-1]["share"] < 0.15


def test_names_stay_text(tmp_path):
    run = tmp_path / "<b onclick='x'>"
    train(run, "ppo", f"{FAULTS}:Marked", 400, env_args={"note": faults.MARKUP})
    data, page = reported(run, tmp_path)
    assert page.text.count("<script>alert(1)</script>") > 8 and str(run) in page.text
    assert ("aria-label", faults.MARKUP) in page.attributes
    assert not {"onclick", "src"} & {name for name, _ in page.attributes}
    assert faults.MARKUP in data["scores"][0]["info"]


def test_a_secret_stays_out(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "very-secret")
    run = train(tmp_path / "run", "ppo", f"{FAULTS}:Sign", env_args={"key": {"$env": "SHOP_KEY"}})
    data, page = reported(run.out, tmp_path)
    assert "SHOP_KEY" in page.text and "very-secret" not in page.text + json.dumps(data)


ROWS = spaces.Box(-1, 1, (4, 3))
KINDS = {
    "masks": ("dqn", partial(Strict, "branches", "info", "nested"), {}),
    "hybrid": ("sac", partial(Strict, "hybrid", "method"), {"model.memory": "gru"}),
    "unbounded": ("ppo", partial(Strict, spaces.Box(0, np.inf, (30,))), {}),
    "choices": ("rainbow", partial(Strict, spaces.Discrete(100)), {}),
    "set": ("ppo", partial(Strict, seen=ROWS), {"model.sets": ["observation"]}),
    "sequence": ("ppo", partial(Strict, seen=spaces.Sequence(spaces.Box(0, 1, (2,)))), {}),
    "groups": ("mappo", partial(Crowd, "box"), {}),
    "tuple": ("qmix", f"{ENVS}:Pair", {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_space_is_played_as_eval_plays_it(kind, tmp_path):
    algo, env, settings = KINDS[kind]
    run = train(tmp_path / "run", algo, env, 60, **settings).out
    data, page = reported(run, tmp_path, env=env)
    expected = rollick.evaluate(run, 6, env=env)["return_mean"]
    assert data["scores"][0]["returns"]["mean"] == pytest.approx(expected)
    assert data["actions"] and all(sum(x["shares"]) == pytest.approx(1) for x in data["actions"])
    assert len(data["dependence"]) == (2 if kind == "groups" else 1)
    assert "One episode" in page.text


def test_in_a_game_only_our_seats_count(tmp_path):
    """Seat a moves five times and b twice, each for nothing that it chooses."""
    run = train(tmp_path / "run", "ppo", f"{ENVS}:Turns", self_play=True, eval__episodes=2).out
    data, _ = reported(run, tmp_path, 2)
    assert data["opponent"] == "random" and data["scores"][0]["wins"] == 0.5
    how = played.Playing(opponent="random")
    match = played.match_of(player := how.open(run), *_source(player), 2, how)
    tracks = watching.watch(match).tracks["group_0"]
    assert [(track.agent, len(track.reward)) for track in tracks] == [("a", 5), ("b", 2)]


def _source(player):
    return played.env_roles.chosen(player.settings).source, player.settings


def test_rivals_who_share_a_policy_are_judged_against_random_play(tmp_path, caplog):
    caplog.set_level("INFO", "rollick")
    run = train(tmp_path / "run", "ppo", f"{FAULTS}:Contest", 1500, **QUICK).out
    data, _ = reported(run, tmp_path, 60)
    assert data["opponent"] == "random" and data["findings"] == []
    assert "random" not in caplog.text.partition("To go faster")[0].replace(str(tmp_path), "")


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_a_run_on_an_imported_table_is_set_beside_its_logs(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        f"{x:.2f},{y:.2f},{'<up>' if y > 0 else 'down'},1" for x, y in rng.normal(size=(200, 2))
    ]
    (tmp_path / "logs.csv").write_text("\n".join(["noise,<price>,move,paid", *rows]))
    options = "--observation", "noise,<price>", "--action", "move", "--reward", "paid"
    imported = cli("import", tmp_path / "logs.csv", *options, "--out", tmp_path / "logs")
    assert imported.returncode == 0, imported.stderr
    run = train(tmp_path / "run", "bc", None, 200, data=str(tmp_path / "logs"), lr=0.01).out
    data, page = reported(run, tmp_path)
    assert data["findings"] == [] and data["episode"] is None and "no environment" in page.text
    assert [x["returns"]["mean"] for x in data["scores"]] == pytest.approx([1, 1], abs=0.1)
    (action,) = data["actions"]
    assert action["name"] == "move" and set(action["labels"]) == {"<up>", "down"}
    assert action["shares"] == pytest.approx(action["other"], abs=0.1)
    assert data["dependence"]["group_0"][0]["name"] == "<price>"


@pytest.mark.cluster
def test_a_policy_that_has_not_learned_from_good_logs_is_behind_them(tmp_path):
    """The right choice is the sign of a product, which the logs have four times in five."""
    rng, data = np.random.default_rng(0), str(tmp_path / "logs")
    with rollick.DemoWriter(data, faults.Sign) as writer:
        for obs in rng.choice([-1.0, 1.0], (1500, 3)):
            is_right = rng.random() < 0.8
            action = int((obs.prod() > 0) == is_right)
            writer.add_episode([obs, obs], [action], [float(is_right)])
    run = train(tmp_path / "run", "bc", None, 1, data=data, lr=1e-9).out
    (finding,) = reported(run, tmp_path)[0]["findings"]
    assert finding["kind"] == "logs"


def test_too_few_episodes_are_no_clean_bill(tmp_path):
    data, page = reported(train(tmp_path / "run", "ppo", f"{FAULTS}:Blind").out, tmp_path, 3)
    assert data["findings"] == [] and "too weak to judge" in page.text
    assert "No fault was found" not in page.text


def test_what_is_missing_is_named(solved, tmp_path):
    unnamed = train(tmp_path / "run", "ppo", lambda: Counter()).out
    data, page = reported(unnamed, tmp_path)
    assert data["checks"] == [] and "Nothing could be checked" in page.text
    assert "--env" in data["left_out"][0] and "Return in training" in page.text
    data, page = reported(solved / "checkpoints/best.msgpack", tmp_path)
    assert data["left_out"] == ["There are no metrics, so there are no curves."] and data["scores"]


@pytest.mark.parametrize(
    "name", ["run-1/self-play", "run-1/memory", "run-2/board", "run-2/impala-sample"]
)
def test_runs_of_earlier_releases(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    run = shutil.copytree(ROOT / "tests/data" / name, tmp_path / "run")
    for packed in run.glob("checkpoints/*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    data, _ = reported(run, tmp_path, 2, trust=True)
    expected = rollick.evaluate(run, 2, opponent=data["opponent"])["return_mean"]
    assert data["scores"][0]["returns"]["mean"] == pytest.approx(expected)


def test_a_strangers_training_environment_is_not_played_without_trust(tmp_path, monkeypatch):
    """Evaluation's is a registered id, which needs none."""
    held_out = {"eval__env": "CartPole-v1"}
    env = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
    run = train(tmp_path / "run", "ppo", env, **held_out).out
    monkeypatch.setenv("HOME", str(tmp_path))
    for trust in (False, True):
        (gap,) = (
            x for x in reported(run, tmp_path, trust=trust)[0]["checks"] if x["kind"] == "gap"
        )
        assert ("--trust" in gap["evidence"]) != trust == (gap["outcome"] != "skipped")


@pytest.mark.cluster
def test_large_observations_and_endless_episodes_have_a_bounded_cost(tmp_path, monkeypatch):
    monkeypatch.setattr(played, "CUT_AT", 150)
    monkeypatch.setattr(played, "STEPS", 500)
    monkeypatch.setattr(watching, "MOST_DECISIONS", 140)
    monkeypatch.setattr(watching, "MOST_BYTES", 2**20)
    monkeypatch.setattr("rollick.training.trainer.PLAY_OUT_S", 0)
    run = train(tmp_path / "run", "ppo", f"{FAULTS}:Wide", 24, model__hidden=[2]).out
    tracemalloc.start()
    try:
        data, _ = reported(run, tmp_path, None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 140 * 80_000  # the observations of the recorded steps
    assert data["episodes"] == 5 and data["scores"][0]["length"] == 150
    assert data["findings"] == [] and any("cut after 150" in text for text in data["left_out"])
    assert not data["episode"]["whole"] and len(data["dependence"]["group_0"]) <= 64
    assert (tmp_path / "report.html").stat().st_size < 200_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "report.pdf"}, "must end in .html"),
        ({"rules": ["runs/other"]}, "--rule takes a script"),
        ({"run": "random"}, "is a script"),
    ],
)
def test_mistakes_are_refused(options, message, solved):
    with pytest.raises(UsageError, match=message):
        report(**{"run": str(solved)} | options)


@pytest.mark.cluster
def test_the_command_reads_and_writes_urls(s3):
    train(run := s3.url("run"), "ppo", f"{ENVS}:Counter", 400)
    done = cli("report", run, "--json", "--out", s3.url("report.html"), "--episodes", 6)
    data = json.loads(done.stdout)
    assert [finding["kind"] for finding in data["findings"]] == ["random"] and data["run"] == run
    with rollick.store.places.file_to_read(s3.url("report.html")) as path:
        assert "Return in training" in Page(path).text


@pytest.mark.cluster
def test_the_driver_reviews_a_run_on_ray_without_torch(tmp_path):
    settings = small("ppo", **QUICK, workers=1)
    program = (
        f"import rollick, sys\nrollick.train('ppo', '{FAULTS}:Throttle', steps=4000, "
        f"out={str(tmp_path)!r}, settings={settings})\nassert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "action is at its upper bound, 5," in done.stderr
