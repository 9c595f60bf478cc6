"""What a service takes, what it refuses, and what it says about itself."""

import json
import math

import gymnasium
import jsonschema
import numpy as np
import pytest
from gymnasium import spaces
from prometheus_client.parser import text_string_to_metric_families

import rollick
from rollick.serving import server
from rollick.serving.deciding import plain
from rollick.serving.options import TOKEN, Options, checked
from tests import envs
from tests.helpers import ENVS, train
from tests.services import JSON, RULES, Client, logged, run_of, table_run

SEEN = [0.1, 0.2, 0.3]
ROW = {"stock": 2, "season": "winter"}
SECRET = "0123456789abcdef"


def fits(client, name, value):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    jsonschema.Draft202012Validator.check_schema(schemas[name])
    return jsonschema.Draft202012Validator(schemas[name]).is_valid(value)


@pytest.mark.parametrize(
    ("action", "mask", "seen"),
    [("hybrid", "info", "nested"), ("branches", "observation", None), ("box", None, None)],
)
def test_it_answers_as_act_does_and_as_its_schema_says(tmp_path, action, mask, seen):
    arguments = {"action": action, "mask": mask, "seen": seen}
    train(tmp_path / "run", "ppo", f"{ENVS}:Strict", 24, env_args=arguments)
    agent, env = rollick.load(tmp_path / "run"), envs.Strict(**arguments)
    client = Client(tmp_path / "run", greedy=True, log=tmp_path / "log")
    for seed in range(3):
        obs, info = env.reset(seed=seed)
        request = plain({"observation": obs, "mask": info.get("action_mask")})
        answer = client.act(**request)
        assert answer["action"] == plain(agent.act(obs, None, request["mask"], greedy=True)[0])
        assert answer["propensity"] == (1 if action == "branches" else None)
        assert fits(client, "Act", request) and fits(client, "Answer", answer)
    assert not fits(client, "Act", {"observation": [1, 2]})
    assert not fits(client, "Answer", answer | {"action": [1]})
    if mask == "info":
        assert client.refusal(observation=request["observation"])[:2] == (422, "mask")


def test_a_table_goes_by_column_name(shop):
    client = Client(shop)
    assert client.act({"Season": "WINTER", "stock": 2, "shop": 7})["action"] == {"order": "pallet"}
    assert client.act([2, "winter"])["action"] == ["pallet"]
    act = client.get("/openapi.json").json()["components"]["schemas"]["Act"]
    by_name = act["properties"]["observation"]["anyOf"][0]
    assert by_name["required"] == ["stock", "season"]
    assert by_name["properties"]["season"] == {"enum": ["summer", "winter"]}
    assert fits(client, "Answer", client.act(ROW)) and fits(
        client, "Answer", client.act([1, "summer"])
    )
    for row, named in [
        (ROW | {"season": "spring"}, "`season`"),
        (ROW | {"stock": math.nan}, "`stock`"),
        (ROW | {"stock": 10**400}, "`stock`"),
        ({"stock": 1}, "`season`"),
    ]:
        status, field, error = client.refusal(observation=row)
        assert (status, field) == (422, "observation") and named in error and len(error) < 700


def test_a_tables_mask_may_be_in_the_row(tmp_path):
    rows = ["x,move,can_buy,can_sell,profit", *["1,buy,1,1,1", "2,sell,0,1,1"] * 4]
    run = table_run(tmp_path, rows, observation="x", action="move", mask="can_*")
    client = Client(run, explore=0.5, log=tmp_path / "log")
    answer = client.act({"x": 1, "can_buy": "no", "can_sell": True})
    assert (answer["action"], answer["propensity"]) == ({"move": "sell"}, 1)
    assert logged(tmp_path / "log")[0].mask == (False, True)
    assert client.refusal(observation={"x": 1})[:2] == (422, "mask")


def test_several_agents_each_get_an_answer(tmp_path):
    train(tmp_path / "crowd", "ppo", f"{ENVS}:Crowd", 24)
    client, obs = Client(tmp_path / "crowd", greedy=True), {"a": SEEN, "other": 3}
    answer = client.act(obs)
    assert answer["action"] == rollick.load(tmp_path / "crowd").act(obs, greedy=True)[0]
    assert answer["propensity"] == {"a": 1, "other": 1} and len({*answer["id"].values()}) == 2
    assert fits(client, "Act", {"observation": obs}) and fits(client, "Answer", answer)
    for wrong in ({"stranger": SEEN}, {"a": SEEN, "other": 4}, SEEN, {}):
        assert client.refusal(observation=wrong)[:2] == (422, "observation")
    pair = Client(f"{RULES}:first_legal", env=f"{ENVS}:Pair")
    assert pair.act([[0], [0]], mask=[[0, 1, 1], [1, 1, 0]])["action"] == [1, 0]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "observation"),
        ({"observation": None}, "observation"),
        ({"observation": [1, 2]}, "observation"),
        ({"observation": [1, [2], 3]}, "observation"),
        ({"observation": {"a": 1}}, "observation"),
        ({"observation": [1, None, 3]}, "observation"),
        ({"observation": [1, "two", 3]}, "observation"),
        ({"observation": [1, math.nan, 3]}, "observation"),
        ({"observation": [1, -math.inf, 3]}, "observation"),
        ({"observation": [1, 1e39, 3]}, "observation"),
        ({"observation": [1, 10**30, 3]}, "observation"),
        ({"observation": SEEN, "mask": [0, 0, 0]}, "mask"),
        ({"observation": SEEN, "mask": [1, 1]}, "mask"),
        ({"observation": SEEN, "mask": [1, math.nan, 1]}, "mask"),
        ({"observation": SEEN, "mask": {"a": "b"}}, "mask"),
        ({"observation": SEEN, "episode": "x" * 201}, "episode"),
        ({"observation": SEEN, "episode": [1]}, "episode"),
        ({"observation": SEEN, "episode": 1, "step": -1}, "step"),
        ({"observation": SEEN, "step": 1}, "step"),
        ({"observation": SEEN, "masks": [1, 1, 1]}, "masks"),
    ],
)
def test_bad_input_is_refused_by_name_and_not_logged(three, tmp_path, body, field):
    status, found, error = Client(three, log=tmp_path).refusal(**body)
    assert (status, found) == (422, field) and f"`{field}`" in error
    assert logged(tmp_path) == []


def test_a_body_that_is_no_object_or_too_large_is_refused(three):
    client = Client(three)
    limit = client.get("/health").json()["max_bytes"]
    whole = json.dumps({"observation": SEEN}).encode().ljust(limit)
    assert client.post("/act", content=whole, headers=JSON).status_code == 200
    bodies = [(b"", 400), (b"{", 400), (b"\xff", 400), (b"[" * 9999, 400), (b"[1]", 422)]
    for body, status in [*bodies, (whole + b" ", 413), (iter([whole, b" "]), 413)]:
        response = client.post("/act", content=body, headers=JSON)
        assert (response.status_code, response.json()["field"]) == (status, "body")


def test_a_long_text_among_numbers_is_refused_before_it_becomes_an_array(three):
    client = Client(three)
    for text in "1" * 65, '1"' * 33:
        assert "long text" in client.refusal(observation=[[text], [1], [1]])[2]
    assert client.act(SEEN, episode='"' * 200)["action"] in range(3)


def test_a_bad_reward_is_refused_by_name(three, tmp_path):
    client = Client(three, log=tmp_path)
    good = {"id": client.act(SEEN)["id"], "reward": 1}
    bad = [{"reward": x} for x in (math.nan, math.inf, 1e39, "1", None, [1])]
    for wrong in [*bad, {"terminated": "no"}, {"id": 5}, {"done": True}]:
        assert client.refusal("/reward", **good | wrong)[:2] == (422, *wrong)
    assert len(logged(tmp_path)) == 1


def test_a_web_page_cannot_use_the_service(three):
    client, body = Client(three), json.dumps({"observation": SEEN})
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain;application/json"):
        assert client.post("/act", content=body, headers={"Content-Type": kind}).status_code == 415
    assert client.post("/act", content=body).status_code == 415
    asks = {"Origin": "http://page.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in client.options("/act", headers=asks).headers
    hosts = {"page.example:8000": 403, "127.0.0.1.page.example": 403, "": 403}
    for host, status in (hosts | {"localhost:1": 200, "[::1]:8000": 200, "127.0.0.1": 200}).items():
        assert (
            client.post("/act", content=body, headers=JSON | {"Host": host}).status_code == status
        )
        assert client.get("/metrics", headers={"Host": host}).status_code == status


def test_with_a_token_only_the_status_is_open(three):
    client = Client(three, token=SECRET)
    for wrong in ("", "Bearer", f"Bearer {SECRET}0", f"Basic {SECRET}", "Bearer é".encode()):
        client.headers = {"Authorization": wrong}
        assert client.refusal(observation=SEEN)[:2] == (401, "Authorization")
        assert client.refusal("/reward", id="x", reward=1)[0] == 401
        assert {client.get(path).status_code for path in ("/metrics", "/openapi.json")} == {401}
        assert client.get("/health").json() == {"status": "ok"}
    client.headers = {"Authorization": f"Bearer {SECRET}", "Host": "policy.example"}
    assert client.act(SEEN)["version"] == client.get("/health").json()["version"]
    assert client.get("/openapi.json").json()["security"] == [{"token": []}]


@pytest.mark.parametrize("token", ["", "short"])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example"])
def test_another_address_needs_a_token_before_anything_listens(monkeypatch, host, token):
    monkeypatch.setenv(TOKEN, token)
    monkeypatch.setattr(server, "_bound", None)
    with pytest.raises(rollick.UsageError, match=TOKEN):
        server.serve(Options(run="none"), host, 0)


def test_metrics_count_what_happened(shop, tmp_path):
    client = Client(shop, log=tmp_path, fallback=f"{RULES}:nothing")
    answers = [client.act(ROW), client.act(ROW), client.act(ROW | {"stock": 99})]
    client.refusal(observation={})
    client.pay(answers[0], 2.5)
    client.pay(answers[2], -1)
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = {(s.name, *sorted(s.labels.items())): s.value for f in families for s in f.samples}
    wanted = {
        ("rollick_requests_total", ("path", "/act"), ("status", "200")): 3,
        ("rollick_requests_total", ("path", "/act"), ("status", "422")): 1,
        ("rollick_request_seconds_count", ("path", "/reward")): 2,
        ("rollick_decisions_total", ("explored", "false"), ("fallback", "false")): 2,
        ("rollick_decisions_total", ("explored", "false"), ("fallback", "true")): 1,
        ("rollick_reward_sum",): 1.5,
        ("rollick_policy", ("version", answers[0]["version"])): 1,
    }
    assert {key: found[key] for key in wanted} == wanted


def test_the_fallback_answers_far_numbers_and_new_categories(shop):
    client = Client(shop, fallback=f"{RULES}:by_season")
    for stock, is_far in (11.9, False), (12.1, True), (-7.9, False), (-8.1, True):
        answer = client.act({"stock": stock, "season": "Summer"})
        assert answer["fallback"] == is_far == ("`stock`" in (answer["reason"] or ""))
        assert answer["action"] == {"order": "box" if is_far else "pallet"}
    for row in ROW | {"season": "spring"}, [2, "spring"]:
        answer = client.act(row)
        assert answer["fallback"] and "`season` has 'spring'" in answer["reason"]
        assert answer["action"] in ({"order": "nothing"}, ["nothing"])
        assert fits(client, "Act", {"observation": row})
    for row in {"stock": math.nan, "season": "spring"}, ROW | {"season": None}:
        assert client.refusal(observation=row)[:2] == (422, "observation")
    assert Client(shop, fallback="random", far=3).act(ROW | {"stock": 5.1})["fallback"]
    assert not Client(shop).act(ROW | {"stock": 1e6})["fallback"]


def test_a_fallback_without_statistics_is_refused(tmp_path):
    run = run_of(tmp_path, spaces.Discrete(3), normalize_observations=False, steps=1)
    with pytest.raises(rollick.UsageError, match="no statistics of observation"):
        Client(run, fallback="random")
    assert not Client(run, fallback="random", far=math.inf).act([99, 0, 0])["fallback"]


def test_a_script_is_served_in_the_spaces_of_an_environment_or_of_data(shop):
    settings = {"env_args.seen": "nested"}
    client = Client(f"{RULES}:of_nested", env=f"{ENVS}:Strict", settings=settings)
    for seed in range(3):
        obs, _ = envs.Strict(seen="nested").reset(seed=seed)
        assert client.act(plain(obs))["action"] == obs["rest"][1]
    client = Client(f"{RULES}:by_season", data=shop.parent / "table.data")
    answer = client.act({"stock": 1e9, "season": "SUMMER"})
    assert answer["action"] == {"order": "box"} and not answer["fallback"]
    assert answer["version"].startswith("by_season-")
    assert client.act(ROW | {"season": "spring"})["action"] == {"order": "nothing"}


@pytest.mark.parametrize("as_fallback", [False, True])
def test_a_script_gets_each_box_in_its_own_dtype_and_unrounded(as_fallback, tmp_path):
    rule, env = f"{RULES}:by_id", f"{RULES}:Orders"
    if as_fallback:
        train(tmp_path, "ppo", env)
    client = Client(tmp_path, fallback=rule) if as_fallback else Client(rule, env=env)
    for first, price, action in (2**60 + 2, 0.1, 1), (2**60 + 3, 0.1, 2), (2**60, 0.1 + 1e-12, 0):
        obs = {"ids": [first, 1], "open": [True], "price": [price]}
        assert client.act(obs)["action"] == action


def test_a_scripts_amounts_are_answered_as_it_gave_them(tmp_path):
    rows = [f"{n},{n * 33.3},{('big', 'small')[n % 2]},1" for n in range(30)]
    header, columns = "cost,price,size,profit", {"observation": "cost", "action": "price,size"}
    run = table_run(tmp_path, [header, *rows], **columns)
    client = Client(run, fallback=f"{RULES}:seven", far=0.01, explore=0.5)
    answers = [client.decide({"cost": 2.99}) for _ in range(20)]
    is_own = [answer["action"] == {"price": 9.99, "size": "big"} for answer in answers]
    assert is_own == [not answer["explored"] for answer in answers] and len(set(is_own)) == 2
    client = Client(f"{RULES}:seven", data=tmp_path / "table.data")
    assert client.act([0.123456789])["action"] == [0.123456789 + 7, "big"]
    client = Client(f"{RULES}:push", env="Pendulum-v1")
    assert [client.act([x, 0, 0])["action"] for x in (1, -1)] == [[np.float32(0.1).item()], [2]]


def test_a_failing_script_is_the_services_fault(tmp_path):
    client = Client(f"{RULES}:wrong", env=f"{RULES}:Three", log=tmp_path)
    for obs, cause in ([0], "ZeroDivisionError"), ([1], "returned 6"):
        status, _, error = client.refusal(observation=np.array(obs))
        assert status == 500 and cause in error
    assert logged(tmp_path) == []


def test_wrong_options_are_refused(three):
    for options, said in [
        ({"run": "random"}, "--env or from --data"),
        ({"run": "random", "env": "CartPole-v1", "fallback": "random"}, "no --fallback"),
        ({"run": three, "env": "CartPole-v1"}, "its own spaces"),
        ({"run": three, "fallback": three}, "file.py:name"),
        ({"run": three, "log": "s3://bucket/log"}, "on a disk"),
    ]:
        with pytest.raises(rollick.UsageError, match=said):
            Client(**options)
    for share in (1.5, -0.1, math.nan):
        with pytest.raises(rollick.UsageError, match="--explore"):
            checked(run="x", explore=share)


class Regions(gymnasium.Env):
    """Of the regions 5 to 8, it never shows 7."""

    observation_space, action_space = spaces.Discrete(4, start=5), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.choice([5, 6, 8])), {}

    def step(self, action):
        return self.reset()[0], 1.0, False, self.np_random.random() < 0.2, {}


@pytest.mark.parametrize(("algo", "normalized"), [("ppo", True), ("ppo", False), ("dqn", True)])
def test_the_fallback_answers_a_discrete_value_that_training_did_not_see(
    algo, normalized, tmp_path
):
    train(tmp_path, algo, Regions, 200, normalize_observations=normalized)
    with Client(tmp_path, fallback="random") as client:
        reasons = [client.act(region)["reason"] for region in (5, 6, 7, 8)]
    assert reasons == [None, None, "observation is 7, which training did not see.", None]
