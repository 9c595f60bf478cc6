"""Rollick, installed into a new environment, trains from another folder.

There is no network here, so the new environment borrows this one's dependencies.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.helpers import ROOT, metrics

pytestmark = pytest.mark.cluster


def run(*command, cwd):
    return subprocess.check_output(command, cwd=cwd, text=True)


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_trains(form, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    if form == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (package,) = source.glob("dist/*.whl")
    else:
        who = "-c", "user.name=test", "-c", "user.email=test@localhost"
        for command in ("init", "-q"), ("add", "."), (*who, "commit", "-qm", "test"):
            run("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"

    venv.create(home)
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin/python"
    offline = "--no-index", "--no-build-isolation", "--no-deps", "--ignore-installed"
    run(python, "-m", "pip", "install", *offline, package, cwd=tmp_path)
    shutil.rmtree(source)

    where = run(python, "-c", "import learner; print(learner.__file__)", cwd=tmp_path)
    assert where.startswith(str(site))
    arguments = "train", "ppo", "CartPole-v1", "--steps", "5000", "--workers", "1", "--out", "run"
    run(home / "bin/rollick", *arguments, cwd=tmp_path)
    assert metrics(tmp_path / "run")[-1]["steps"] >= 5000
