"""Memory by episode, and newer checkpoints."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

import rollick
from rollick.serving import opening
from rollick.serving.deciding import plain
from rollick.store import checkpoints
from tests.helpers import wait_for
from tests.services import RULES, Client, logged, run_of, shop_run, with_scores

SEEN = [0.1, 0.2, 0.3]


def counting(**options):
    """Its action is the number of observations that the episode has had, modulo 3."""
    return Client(f"{RULES}:Counting", env=f"{RULES}:Three", **options)


def test_each_episode_has_its_own_memory(recurrent):
    client, agent = Client(recurrent, greedy=True), rollick.load(recurrent)
    rng, states, steps = np.random.default_rng(0), {"a": None, 7: None}, {"a": 0, 7: 0}
    for episode in ("a", 7, 7, "a", "a", 7):
        obs = rng.uniform(-1, 1, 3)
        action, states[episode] = agent.act(obs, states[episode], greedy=True)
        answer = client.act(obs, episode=episode)
        assert (answer["action"], answer["step"]) == (plain(action), steps[episode])
        steps[episode] += 1
        assert client.refusal(observation=[1], episode=episode)[0] == 422  # and changes nothing
    blank = plain(agent.act(obs, greedy=True)[0])
    assert client.act(obs)["action"] == blank != plain(action)


def test_memory_has_the_action_that_was_answered(recurrent):
    client, agent = Client(recurrent, greedy=True, explore=0.5), rollick.load(recurrent)
    state, explored = None, []
    for _ in range(12):
        (own_choice, own_amounts), state = agent.act(SEEN, state, greedy=True)
        answer = client.act(SEEN, episode="a")
        choice, amounts = answer["action"]
        explored.append(answer["explored"])
        if not answer["explored"]:
            assert (choice, amounts) == (own_choice, own_amounts.tolist())
        state = state._replace(continuous=np.float32([amounts]), discrete=np.array([[choice]]))
    assert (True, False) in itertools.pairwise(explored)


def test_memory_ends_with_its_episode_or_its_time_and_is_bounded(tmp_path):
    client, now = counting(log=tmp_path, memory_s=60, max_episodes=2), [0.0]
    episodes = client.service.episodes
    episodes.clock = lambda: now[0]

    def count(episode, at):
        now[0] = at
        answer = client.act([0], episode=episode)
        assert answer["action"] == answer["step"] % 3
        return answer

    assert [count("a", at)["step"] for at in (0, 59, 118, 179)] == [0, 1, 2, 0]
    assert [count(name, 180)["step"] for name in "bacab"] == [0, 1, 0, 2, 0]
    assert len(episodes) == 2 and episodes.forgotten == {"expired": 1, "evicted": 2}
    client.pay(count("a", 180), 1)
    client.pay(count("b", 180), 1, terminated=True)
    assert len(episodes) == 1 and [count(name, 180)["step"] for name in "ab"] == [4, 0]


def test_a_step_reveals_memory_that_is_not_the_clients():
    client = counting()
    assert [client.act([0], episode="a", step=step)["action"] for step in (0, 1, 0, 1)] == [
        0,
        1,
    ] * 2
    for episode, step in ("a", 1), ("a", 3), ("forgotten", 2):
        assert client.refusal(observation=[0], episode=episode, step=step)[:2] == (409, "step")
    assert client.act([0], episode="a", step=2)["action"] == 2


def test_a_fallback_that_is_a_class_sees_the_whole_episode(three):
    client = Client(three, greedy=True, fallback=f"{RULES}:Counting")
    actions = [client.act(obs, episode="a")["action"] for obs in (SEEN, SEEN, [99, 0, 0])]
    assert actions == [1, 1, 2]


def test_a_newer_checkpoint_is_taken_and_no_request_is_dropped(three, tmp_path):
    run = shutil.copytree(three, tmp_path / "run")
    with Client(run, greedy=True, reload_s=0.01, log=tmp_path / "log") as client:
        answers = [client.act(SEEN)]

        def until(action):
            def is_there():
                answers.append(client.act(SEEN))
                return answers[-1]["action"] == action

            wait_for(is_there, every=0.001)

        with ThreadPoolExecutor(1) as pool:
            for action, scores in (0, [1, 0, 0]), (2, [0, 0, 1]):
                asking = pool.submit(until, action)
                with_scores(run, scores)
                asking.result()
        assert client.get("/health").json()["version"] == answers[-1]["version"]
    by_version = dict.fromkeys((answer["version"], answer["action"]) for answer in answers)
    assert [action for _, action in by_version] == [1, 0, 2] and len(dict(by_version.keys())) == 3
    assert [(one.id, one.version) for one in logged(tmp_path / "log")] == [
        (answer["id"], answer["version"]) for answer in answers
    ]


def test_an_episode_with_memory_keeps_the_version_that_it_began_with(recurrent, tmp_path):
    run = shutil.copytree(recurrent, tmp_path / "run")
    client, agent = Client(run, greedy=True), rollick.load(run)
    old = client.act(SEEN, episode="old")["version"]
    with_scores(run, [0, 0, 9, 0.5, 0.25])
    assert client.service.source.look() and not client.service.source.look()
    answer = client.act(SEEN, episode="old")
    wanted = agent.act(SEEN, agent.act(SEEN, greedy=True)[1], greedy=True)[0]
    assert (answer["version"], answer["action"]) == (old, plain(wanted))
    answer = client.act(SEEN, episode="new")
    assert answer["version"] != old and answer["action"] == [2, [0.5, 0.25]]


def linked(link, run):
    (new := link.with_name("new")).symlink_to(run)
    return new.replace(link)


def test_a_link_may_lead_to_another_run_with_more_categories(shop, tmp_path):
    client, row = Client(linked(tmp_path / "now", shop)), {"stock": 1, "season": "spring"}
    assert client.refusal(observation=row)[0] == 422
    wider = with_scores(shop_run(tmp_path, ("spring", "summer", "winter")), [1, 0, 0])
    linked(tmp_path / "now", wider)
    assert client.service.source.look() and client.act(row)["action"] == {"order": "box"}


def test_a_checkpoint_that_does_not_fit_is_refused_and_the_old_one_goes_on(three, tmp_path):
    client = Client(linked(tmp_path / "now", three), greedy=True)
    four = run_of(tmp_path / "four", spaces.Discrete(4), steps=1)
    gru = run_of(tmp_path / "gru", spaces.Discrete(3), steps=1, model__memory="gru")
    (cut := tmp_path / "cut.msgpack").write_bytes(checkpoints.listed(three)[0].read_bytes()[:99])
    for run, why in (four, "other actions"), (gru, "memory"), (cut, "damaged"), ("no", "no folder"):
        linked(tmp_path / "now", run)
        assert not client.service.source.look() and client.act(SEEN)["action"] == 1
        health = client.get("/health")
        assert health.status_code == 200 and why in health.json()["refused_checkpoint"]
    linked(tmp_path / "now", three)
    client.service.source.look()
    assert client.get("/health").json()["refused_checkpoint"] is None


ENCODER = """
import torch

class Own(torch.nn.Module):
    size = 3

    def __init__(self, shapes):
        super().__init__()

    def forward(self, parts):
        return parts["observation"]
"""


def test_trust_does_not_cover_code_that_comes_later(three, tmp_path, monkeypatch):
    (code := tmp_path / "stranger.py").write_text(ENCODER)
    monkeypatch.setenv("HOME", str(tmp_path / "their home"))
    theirs = run_of(
        tmp_path / "run", spaces.Discrete(3), [0.8, 0.1, 0.1], steps=1, model__encoder=f"{code}:Own"
    )
    code.unlink()
    monkeypatch.setenv("HOME", str(tmp_path / "our home"))
    with pytest.raises(rollick.UsageError, match="--trust"):
        Client(theirs)
    client = Client(linked(tmp_path / "now", three), greedy=True, trust=True)
    linked(tmp_path / "now", theirs)
    assert not client.service.source.look() and client.act(SEEN)["action"] == 1
    assert "--trust" in client.get("/health").json()["refused_checkpoint"]
    rollick.load(theirs, trust=True)
    assert any(client.service.source.look() for _ in range(opening.LOOKS_TO_RETRY))
    assert client.act(SEEN)["action"] == 0
