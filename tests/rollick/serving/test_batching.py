"""Requests that wait together share a forward pass, and each gets the answer it would get alone."""

import asyncio

import numpy as np
import pytest

import rollick
from rollick.serving.batching import Batcher
from rollick.serving.messages import Act
from tests.services import RULES, Client, logged

SEEN = [0.1, 0.2, 0.3]


def at_once(client, requests):
    """Each one's answer or refusal."""

    async def ask():
        batcher = Batcher(client.service)
        asked = (batcher.act(Act(**request)) for request in requests)
        return await asyncio.gather(*asked, return_exceptions=True)

    return asyncio.run(ask())


def rows_by_pass(client):
    (policy,) = client.service.source.player.agent._model.policies.values()
    forward, rows = policy.forward, []

    def counted(inputs):
        rows.append(len(inputs.obs["observation"]))
        return forward(inputs)

    policy.forward = counted
    return rows


def test_each_episode_follows_its_own_memory(recurrent, tmp_path):
    client, agent = Client(recurrent, greedy=True, log=tmp_path), rollick.load(recurrent)
    rows, rng = rows_by_pass(client), np.random.default_rng(0)
    episodes = [*range(20), 3, 5, "new", "3"]
    requests = [{"observation": rng.uniform(-1, 1, 3).tolist(), "episode": e} for e in episodes]
    answers, states = at_once(client, requests), {}
    assert rows == [16, 4, 3, 1]
    assert [answer["step"] for answer in answers] == [0] * 20 + [1, 1, 0, 2]
    for request, answer, entry in zip(requests, answers, logged(tmp_path), strict=True):
        obs, episode = request["observation"], str(request["episode"])
        (choice, amounts), states[episode] = agent.act(obs, states.get(episode), greedy=True)
        assert answer["action"] == [choice, pytest.approx(amounts, abs=1e-7)]
        assert (entry.id, entry.episode, list(entry.observation)) == (answer["id"], episode, obs)


def test_masks_and_the_fallback_stay_with_their_requests(three, tmp_path):
    options = {"greedy": False, "explore": 0.5, "fallback": f"{RULES}:first_legal"}
    client = Client(three, log=tmp_path, **options)
    cases = [
        (SEEN, None, [0.1 + 1 / 6, 0.25 + 1 / 6, 0.15 + 1 / 6]),
        (SEEN, (True, False, True), [0.45, 0, 0.55]),
        (SEEN, (False, True, False), [0, 1, 0]),
        ([99, 0, 0], (False, True, True), [0, 0.75, 0.25]),
        ([99, 0, 0], (True, True, False), [0.75, 0.25, 0]),
    ] * 20
    answers = at_once(client, [{"observation": obs, "mask": mask} for obs, mask, _ in cases])
    for (obs, mask, wanted), answer, entry in zip(cases, answers, logged(tmp_path), strict=True):
        assert answer["propensity"] == pytest.approx(wanted[answer["action"]]) != 0
        assert answer["fallback"] == (obs != SEEN) and entry.mask == mask


def test_only_the_request_at_fault_is_refused(recurrent, tmp_path):
    client = Client(recurrent, log=tmp_path)
    seen = [SEEN, [1, 2], [1, 10**30, 3], SEEN]
    answers = at_once(client, [{"observation": obs, "episode": e} for e, obs in enumerate(seen)])
    for refusal, cause in zip(answers[1:3], ("shape", "64 bits"), strict=True):
        assert refusal.status == 422 and cause in str(refusal)
    assert [entry.id for entry in logged(tmp_path)] == [answers[0]["id"], answers[3]["id"]]
    assert [client.act(SEEN, episode=episode)["step"] for episode in range(4)] == [1, 0, 0, 1]
