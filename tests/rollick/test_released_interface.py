"""Programs that were written against the first release keep working.

`tests/data/release-0.1` has that release's examples, unchanged, and a list of its interface.
"""

import inspect
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from importlib.util import find_spec

import pytest
import yaml

import rollick
from rollick.cli import cli
from rollick.config.files import dotted, read_settings
from tests.helpers import ROOT, demonstrate, metrics

RELEASE = ROOT / "tests/data/release-0.1"
INTERFACE = yaml.safe_load((RELEASE / "interface.yaml").read_text())
# The Python files under `published` are run by the settings files that name them.
EXAMPLES = sorted([*RELEASE.glob("examples/*.py"), *RELEASE.glob("examples/**/*.yaml")])
# A later option wins over the example's own.
BRIEFLY = {
    "train": "--workers 0 --steps 48 --set envs_per_worker=2 --set unroll=8 --set minibatch=16 "
    "--set eval.episodes=2",
    "eval": "--episodes 2",
    "watch": "--episodes 1",
    "check": "",
}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.copytree(RELEASE / "examples", folder / "examples")
    demonstrate(folder, "CartPole-v1")
    return folder


@pytest.fixture(autouse=True)
def in_checkout(checkout, monkeypatch):
    monkeypatch.chdir(checkout)


def test_every_public_name_exists():
    assert set(INTERFACE["names"]) <= set(rollick.__all__)
    for name, attributes in INTERFACE["attributes"].items():
        kind = getattr(rollick, name)
        assert set(attributes) <= {*dir(kind), *inspect.get_annotations(kind)}


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_function_takes_what_it_took(name):
    then = inspect.signature(eval(f"lambda {INTERFACE['signatures'][name][1:-1]}: 0")).parameters
    now = inspect.signature(eval(f"rollick.{name}")).parameters
    for place, old in enumerate(then.values()):
        new = now[old.name]
        assert old.default in (old.empty, new.default)
        if old.kind is not old.KEYWORD_ONLY:
            assert new.kind is old.kind and list(now).index(old.name) == place
    assert all(new.default is not new.empty for new in now.values() if new.name not in then)


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_a_command_has_its_flags_and_their_defaults(command):
    now = {flag: one for one in cli.commands[command].params for flag in one.opts}
    then = INTERFACE["commands"][command]
    for flag, default in then.items():
        assert default in (None, now[flag].default)
    assert all(set(one.opts) & set(then) for one in now.values() if one.required)


@pytest.mark.parametrize("name", INTERFACE["runs"])
def test_every_setting_is_taken_and_every_metric_is_reported(name, tmp_path):
    then = INTERFACE["runs"][name]
    rollick.train(settings=then["settings"], out=tmp_path)
    assert set(then["metrics"]) <= {key for line in metrics(tmp_path) for key in line}
    stored = dict(dotted(read_settings(tmp_path / "config.yaml")))
    for key, value in then["settings"].items():
        if value != {} and not str(value).startswith(("examples/", "demos")):  # made absolute
            assert stored[key] == value, key
    if name == "self-play":
        assert set(INTERFACE["evaluation"]) <= set(rollick.evaluate(tmp_path, 2, opponent="random"))


def commands_in(example):
    """Those that its first lines show. The published settings files show none."""
    text = example.read_text().replace("\\\\\n", "")
    shown = re.findall(r"^(?:# |    )rollick (.*)", text, re.MULTILINE)
    return [f"train examples/published/{example.name}"] if "published" in example.parts else shown


@pytest.mark.parametrize("example", list(filter(commands_in, EXAMPLES)), ids=lambda path: path.name)
def test_an_examples_commands_run(example, checkout):
    if "lunarlander" in example.name and not find_spec("Box2D"):
        pytest.skip("Box2D does not install on this Python")
    shutil.rmtree(checkout / "runs", ignore_errors=True)
    for command in map(shlex.split, commands_in(example)):
        try:
            cli.main(command + BRIEFLY[command[0]].split(), standalone_mode=False)
        except SystemExit as ending:
            assert not ending.code
    (run,) = checkout.glob("runs/*")
    assert metrics(run)[-1]["steps"] >= 48


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("examples/tune.py CartPole-v1 --trials 1 --steps 400", "Best return"),
        ("examples/submit.py algo=appo env=CartPole-v1 workers=0 steps=100 out=night", "night"),
    ],
)
def test_an_example_script_runs(command, said, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert said in capsys.readouterr().out


def test_what_the_ssh_example_installs_exists():
    text = (RELEASE / "examples/ssh_cluster.yaml").read_text()
    constraints, extra = re.search(r"--constraint (\S+) '\.\[(\w+)\]'", text).groups()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (ROOT / constraints).exists() and extra in project["optional-dependencies"]
