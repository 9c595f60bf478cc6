"""The manual's commands and code run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rollick
from tests.helpers import ROOT, metrics, train

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def run(tmp_path):
    """In a copy of the checkout whose `.venv` is this environment."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return lambda *command: subprocess.run(command, cwd=tmp_path, env=os.environ | path, check=True)


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_the_readmes_commands_run(run, tmp_path):
    make = "make --assume-old=.venv/.base --assume-old=.venv/.all"
    script = "".join(blocks("README.md", "sh")).replace("make train", f"{make} train")
    run("bash", "-ec", script.replace("make test", f"{make} --dry-run test"))  # this is that
    (solved,) = tmp_path.glob("runs/ppo-CartPole-v1-*")
    assert metrics(solved)[-1]["return_mean"] >= 475 and metrics(solved)[-1]["workers"]
    assert {path.suffix for path in tmp_path.glob("courier.*")} == {
        ".gif",
        ".png",
        ".html",
        ".onnx",
    }


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/rewards.md"])
@pytest.mark.usefixtures("warm_starts")
def test_whole_programs_run(page, run):
    programs = [code for code in blocks(page, "python") if code.startswith("import")]
    assert programs
    for program in programs:
        run(sys.executable, "-c", program)


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_the_logs_example_learns_to_order_for_the_season(run, capfd):
    run("bash", "-ec", "".join(blocks("docs/offline.md", "sh")).replace("5000", "2000"))
    said = capfd.readouterr().out
    estimated, logged = (
        float(re.search(rf"{x} return ([\d.]+)", said)[1]) for x in ("Estimated", "Logged")
    )
    run(sys.executable, "-c", *blocks("docs/offline.md", "python"))
    assert estimated > 1.2 * logged and capfd.readouterr().out.strip() in ("box", "pallet")


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_the_estimates_example_finds_a_policy_that_beats_the_rule(run, capfd):
    run("bash", "-ec", "".join(blocks("docs/estimates.md", "sh")))
    said = capfd.readouterr().out
    assert "runs/offers is better than examples/offers.py" in said and "Do not trust" not in said


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_the_commands_for_runs_run(run, tmp_path):
    script = re.sub(
        r"--steps (\d)e5", r"--steps \1e3 --workers 0", "".join(blocks("docs/runs.md", "sh"))
    )
    run("bash", "-ec", script.replace("--episodes 100", "--episodes 3"))
    assert metrics(tmp_path / "runs/a")[-1]["steps"] >= 2000
    assert (tmp_path / "a.gif").exists() and (tmp_path / "curves.png").exists()


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_the_tutorial_ends_with_a_policy_that_beats_the_rule_on_held_out_data(run, tmp_path):
    script = "".join(blocks("docs/tutorial.md", "sh")).replace("steps=100000", "steps=4000")
    script = script.replace("--steps 200000", "--steps 100000 --set gamma=0.8")
    run("bash", "-ec", script.replace("[2023]'", "[2023]' >table"))
    assert "runs/shop is better than examples/stock/shop.py:" in (tmp_path / "table").read_text()
    assert (tmp_path / "shop.onnx").exists()


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_the_reports_example_writes_its_page(run, tmp_path):
    run("bash", "-ec", "".join(blocks("docs/report.md", "sh")).replace("2e4", "4e3 --workers 0"))
    assert "order_up_to" in (tmp_path / "shop.html").read_text("utf-8")


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_the_commands_for_constraints_run(run, capfd):
    script = "".join(blocks("docs/constraints.md", "sh")).replace("--episodes 100", "--episodes 3")
    run("bash", "-ec", re.sub(r"--steps \S+", "--steps 1010 --workers 0", script))
    assert "random breaks a limit: strain_mean is" in capfd.readouterr().out


@pytest.mark.cluster
@pytest.mark.usefixtures("warm_starts")
def test_the_commands_for_experiments_run(run, tmp_path, capfd):
    (tmp_path / "mine.py").write_text(blocks("docs/experiments.md", "python")[0])
    train(tmp_path / "runs/shop", "ppo", f"{tmp_path}/examples/stock/shop.py:Shop")
    script = "".join(blocks("docs/experiments.md", "sh")).replace("5e4", "1e3 --workers 0")
    run("bash", "-ec", re.sub(r"--episodes \d+", "--episodes 3", script))
    said = capfd.readouterr().out
    assert "mine.py:policy " in said and "missed, at the end" in said


@pytest.mark.parametrize("baseline", ["examples/stock/shop.py:order_up_to", "random"])
def test_the_tutorial_shows_what_its_baselines_earn(baseline, monkeypatch):
    monkeypatch.chdir(ROOT)
    shown = re.search(rf"^{baseline} +(\S+)", (ROOT / "docs/tutorial.md").read_text(), re.M)[1]
    shop, year = "examples/stock/shop.py:Shop", {"env_args.years": [2023]}
    found = rollick.evaluate(baseline, 100, env=shop, settings=year)
    assert found["return_mean"] == pytest.approx(float(shown), abs=0.01)


def test_the_metrics_page_has_every_key(tmp_path):
    page = (ROOT / "docs/metrics.md").read_text()
    for algo in ("ppo", "sac"):
        keys = train(tmp_path / algo, algo, "Pendulum-v1").metrics
        assert [key for key in keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", text):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
    for name in re.findall(
        r"\b(?:examples|tests|learner|policies|rollout|rollick)/[\w/]+\.\w+", text
    ):
        assert (ROOT / name).exists(), name
