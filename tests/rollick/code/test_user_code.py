"""The user's own encoder, network, wrappers and callback, and the examples of them."""

import shutil
import subprocess
import sys
from functools import partial

import gymnasium
import pytest
import torch
import yaml

import rollick
from rollick import UsageError
from rollick.store import checkpoints
from tests.envs import Counter, Crowd
from tests.helpers import ROOT, cli, metrics, train

PARTS = f"{ROOT}/examples/own_parts.py"
OWN = {"model.encoder": f"{PARTS}:Encoder", "model.network": f"{PARTS}:Residual"}


class Unflat(torch.nn.Module):
    def __init__(self, inputs):
        super().__init__()

    def forward(self, x):
        return x[:, :, None]


def test_the_example_trains_on_a_ray_worker_and_opens_after_its_files_moved(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    done = cli("train", "examples/own_parts.yaml", "--workers", 1, "--out", "run", cwd=tmp_path)
    last = metrics(tmp_path / "run")[-1]
    assert done.returncode == 0 and last["steps"] < 300_000  # the callback stopped it
    assert last["info_success"] > 0.9 and last["info_slips"] > 0.3

    (tmp_path / "examples").rename(tmp_path / "moved")
    assert "or in the run's config.yaml" in cli("eval", "run", cwd=tmp_path).stderr
    rollick.load(tmp_path / "run")
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace("/examples/", "/moved/"))
    assert "info_slips" in cli("eval", "run", cwd=tmp_path).stdout


@pytest.mark.parametrize("algo", ["mappo", "poca", "ppo", "qmix", "sac"])
def test_own_modules_are_trained_and_saved_in_every_family(algo, tmp_path):
    env, found = partial(Crowd, "branches", "info", "nested"), []
    train(tmp_path, algo, env, 40, model__memory="gru", **OWN)
    found.append(checkpoints.latest(tmp_path).learner["model"])
    rollick.resume(tmp_path, steps=150, env=env)
    found.append(checkpoints.latest(tmp_path).learner["model"])
    own = [name for name in found[0] if ".module." in name and "group_0" in name]
    assert any("encoder.own" in name for name in own) and any("block" in name for name in own)
    assert all((found[0][name] != found[1][name]).any() for name in own)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"model.network": Unflat},
            r"must return \[N, features\]. For N = 3 it returned \(3, 1, 1",
        ),
        ({"model.network": lambda n: Unflat(n)}, "must be a class at the top of a file"),
        (OWN | {"model.encoder_args.depth": 2}, "unexpected keyword argument 'depth'"),
        (OWN | {"model.encoder_args.f": lambda: 0}, r"`model.encoder_args.f` .* cannot be stored"),
        ({"model.encoder": f"{PARTS}:Encodr"}, "The nearest is 'Encoder'"),
        ({"wrappers": [f"{PARTS}:Slippery"]}, "missing a required argument: 'chance'"),
        ({"wrappers": f"{PARTS}:Slippery"}, "it should be a list"),
        ({"callback": PARTS}, "must be `path/to/file.py:name`"),
    ],
)
def test_what_does_not_fit_is_refused_and_leaves_nothing(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(tmp_path / "run", "ppo", Counter, **settings)
    assert not (tmp_path / "run").exists()


def test_wrappers_apply_in_order_and_again_when_a_run_is_opened(tmp_path):
    clip = {"gymnasium.wrappers:ClipReward": {"min_reward": 0, "max_reward": 0.5}}
    limit = {gymnasium.wrappers.TimeLimit: {"max_episode_steps": 2}}
    assert train(tmp_path, "ppo", Counter, wrappers=[clip, limit]).metrics["return_mean"] == 1
    assert len(yaml.safe_load((tmp_path / "config.yaml").read_text())["wrappers"]) == 2
    assert rollick.evaluate(tmp_path)["return_mean"] == 1


NETWORK = """
import enum, torch
{imports}
class Sign(enum.Enum):
    PLUS = 1
class Network(torch.nn.Module):
    def __init__(self, inputs, sign, shape):
        super().__init__()
        assert sign is Sign.PLUS and shape == (1, 2)
        self.layer = torch.nn.Linear(inputs, 4)
    def forward(self, x):
        {late}
        return self.layer(x) * gains.GAIN * late.GAIN
"""


@pytest.mark.parametrize("layout", ["file", "package"])
def test_a_run_keeps_the_code_that_it_was_trained_with(layout, tmp_path, monkeypatch, caplog):
    folder, run, obs = tmp_path / "project/nets_of_mine", tmp_path / "run", Counter().reset()[0]
    folder.mkdir(parents=True)
    start = "from . import" if layout == "package" else "import"
    text = NETWORK.format(imports=f"{start} my_gains as gains", late=f"{start} my_late as late")
    for name, content in {"net": text, "my_gains": "GAIN = 2", "my_late": "GAIN = 3"}.items():
        (folder / f"{name}.py").write_text(content)
    monkeypatch.syspath_prepend(folder.parent)
    place = "nets_of_mine.net" if layout == "package" else folder / "net.py"
    args = {"sign": {"$name": f"{place}:Sign.PLUS"}, "shape": (1, 2)}
    train(run, "ppo", Counter, 20, model__network=f"{place}:Network", model__network_args=args)
    logits = rollick.load(run).logits(obs)
    assert "has changed" not in caplog.text

    (folder / "my_late.py").write_text("GAIN = 300")
    for name in [name for name in sys.modules if name.endswith(("my_gains", "my_late"))]:
        monkeypatch.setattr(sys.modules[name], "GAIN", 300)
    assert (rollick.load(run).logits(obs) == logits).all()
    assert "my_late.py has changed" in caplog.text

    shutil.rmtree(folder.parent)
    assert (rollick.load(checkpoints.listed(run)[0]).logits(obs) == logits).all()
    train(tmp_path / "next", "ppo", Counter, 20, start_from=run, lr=1e-12)
    rollick.resume(run, steps=60, settings={"lr": 1e-12})
    for one in (run, tmp_path / "next"):
        assert checkpoints.latest(one).code == checkpoints.best(run).code
    if layout == "file":
        assert cli("resume", run, "--steps", 200, "--workers", 1).returncode == 0


def test_the_tuning_example_finds_settings():
    command = [sys.executable, "examples/tune.py", "CartPole-v1", "--trials=2", "--steps=8000"]
    said = subprocess.check_output(command, cwd=ROOT, text=True)
    assert float(said.split()[2].rstrip(",")) > 30 and "'lr'" in said
