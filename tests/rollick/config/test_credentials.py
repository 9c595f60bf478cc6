"""A secret reaches the environment, and no file or log."""

import dataclasses
import logging
import pickle
from functools import partial

import gymnasium
import pytest

import rollick
from rollick import RunError, UsageError
from rollick.config import arguments
from rollick.config.files import read_assignment
from tests.helpers import train

KEY = "sk-7f3a9c1e"
FROM_ENV = {"$env": "SIM_KEY"}


@dataclasses.dataclass
class Login:
    password: str = ""


class Remote(gymnasium.Wrapper):
    """It pays 1 for each of its arguments that has the key."""

    def __init__(self, env=None, api_key: str = "", login=None, port: int = 80, url="", fails_at=0):
        super().__init__(env or gymnasium.make("CartPole-v1", max_episode_steps=1))
        self.pay = (api_key == KEY) + (login == Login(KEY)) + (port + 1 == 8081)
        self.key, self.steps_left = api_key, fails_at

    def step(self, action):
        self.steps_left -= 1
        if self.steps_left == 0:
            raise ConnectionError(f"401 for the key {self.key}")
        obs, reward, *rest = self.env.step(action)
        return obs, reward + self.pay, *rest

    def sign_in(self, key):
        self.pay += 10 * (key == KEY)


@pytest.fixture(autouse=True)
def variables(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rollick")
    monkeypatch.setenv("SIM_KEY", KEY)
    monkeypatch.setenv("SIM_PORT", "8080")


def leaks(folder, caplog):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return KEY in caplog.text or any(KEY.encode() in path.read_bytes() for path in files)


def test_a_variable_is_read_at_each_opening_and_never_stored(tmp_path, caplog, monkeypatch):
    login = {"$class": f"{__name__}:Login", "password": FROM_ENV}
    args = {"api_key": FROM_ENV, "login": login, "port": {"$env": "SIM_PORT"}}
    wrappers = [{Remote: {"api_key": FROM_ENV}}]
    run = train(tmp_path, "ppo", Remote, 20, env_args=args, wrappers=wrappers)
    assert run.metrics["return_mean"] == rollick.evaluate(tmp_path, 1)["return_mean"] == 5

    def sign_in(line, run):
        run.call_envs("sign_in", FROM_ENV)
        return True

    rollick.resume(tmp_path, steps=10**4, callback=sign_in)
    assert not leaks(tmp_path, caplog)
    monkeypatch.setenv("SIM_KEY", "another")
    assert rollick.evaluate(tmp_path, 1)["return_mean"] == 2
    monkeypatch.delenv("SIM_KEY")
    rollick.load(tmp_path)
    with pytest.raises(UsageError, match=r"SIM_KEY, which .* is not set"):
        rollick.evaluate(tmp_path)


def test_a_worker_reads_its_own_variable(monkeypatch):
    sent = pickle.dumps(arguments.to_pass("env_args", {"api_key": FROM_ENV}, Remote))
    monkeypatch.setenv("SIM_KEY", "of the node")
    assert KEY.encode() not in sent and pickle.loads(sent) == {"api_key": "of the node"}


def test_a_simulators_error_and_a_partial_do_not_give_the_key_away(tmp_path, caplog):
    with pytest.raises(RunError):
        train(tmp_path / "a", "ppo", Remote, 10**4, env_args={"api_key": FROM_ENV, "fails_at": 20})
    assert "401 for the key {$env: SIM_KEY}" in (tmp_path / "a/ending.txt").read_text()
    train(tmp_path / "b", "ppo", partial(Remote, None, KEY[:5], login=Login(KEY[:5])), 20)
    assert not leaks(tmp_path, caplog) and KEY[:5] not in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"env_args.api_key": KEY},
        {"env_args.login": Login(KEY)},
        {"env_args.login": {"headers": [{"X-API-Key": KEY}]}},
        {"env_args.url": f"postgres://me:{KEY}@localhost/db"},
        {"env_args.url": f"https://localhost/v1?a=1&token={KEY}"},
        {"wrappers": [partial(Remote, api_key=KEY)]},
        {"eval.wrappers": [{f"{__name__}:Remote": {"api_key": KEY}}]},
        {"eval.env_args.api_key": KEY},
        {"curriculum": [{"env_args": {"api_key": KEY}}]},
        {"model.encoder_args.token": KEY},
        {"bc.demos": f"file://me:{KEY}@/demos"},
    ],
    ids=range(11),
)
def test_a_literal_secret_is_refused(settings, tmp_path, caplog):
    with pytest.raises(UsageError, match="holds a secret") as refusal:
        train(tmp_path, "ppo", Remote, **settings)
    assert KEY not in str(refusal.value) and not leaks(tmp_path, caplog)


def test_a_callback_and_resume_cannot_store_one_either(tmp_path, caplog):
    ordinary = {"pad_token": "<pad>", "token": 3, "secret": "", "url": "http://localhost:80/a@b"}
    train(tmp_path, "ppo", Remote, 20, env_args={"login": ordinary})
    for how in (
        {"settings": {"env_args.api_key": KEY}},
        {"callback": lambda line, run: run.set("env_args.api_key", KEY)},
        {"callback": lambda line, run: run.call_envs("sign_in", {"token": KEY})},
    ):
        with pytest.raises(UsageError, match="holds a secret"):
            rollick.resume(tmp_path, steps=10**4, **how)
    assert not leaks(tmp_path, caplog)


def test_a_variable_is_refused_where_its_value_would_be_stored(tmp_path):
    with pytest.raises(UsageError, match=r"`\$env` inside a `\$path`"):
        train(tmp_path, "ppo", Remote, env_args={"url": {"$path": FROM_ENV}})
    with pytest.raises(UsageError, match="only arguments"):
        train(tmp_path, "ppo", Remote, data=FROM_ENV)


@pytest.mark.parametrize("argument", ["api_key=48151623", "url=host=h password=hunter22"])
def test_digits_and_connection_strings_are_secrets_too(argument, tmp_path):
    with pytest.raises(UsageError, match="holds a secret"):
        train(tmp_path, "ppo", Remote, **read_assignment(f"env_args.{argument}"))
