"""The manual's commands and code run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, metrics

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def run(tmp_path):
    """In a copy of the checkout whose `.venv` is this environment."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return lambda *command: subprocess.run(command, cwd=tmp_path, env=environment, check=True)


def test_the_readmes_commands_run(run, tmp_path):
    make = "make --assume-old=.venv/.base --assume-old=.venv/.all"
    script = "".join(blocks("README.md", "sh")).replace("make train", f"{make} train")
    run("bash", "-ec", script.replace("make test", f"{make} --dry-run test"))  # this is that
    (solved,) = tmp_path.glob("runs/ppo-CartPole-v1-*")
    assert metrics(solved)[-1]["return_mean"] >= 475 and metrics(solved)[-1]["workers"]
    assert {path.suffix for path in tmp_path.glob("courier.*")} == {".gif", ".png", ".onnx"}


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/rewards.md"])
def test_whole_programs_run(page, run):
    (program,) = [code for code in blocks(page, "python") if code.startswith("import")]
    run(sys.executable, "-c", program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", text):
        assert (page.parent / target).exists()
        assert not anchor or f"# {anchor}\n" in (page.parent / target).read_text().lower()
    for name in re.findall(
        r"\b(?:examples|tests|learner|policies|rollout|rollick)/[\w/]+\.\w+", text
    ):
        assert (ROOT / name).exists(), name
