"""Rollick, installed into a new environment, trains from another folder.

There is no network here, so the new environment borrows this one's dependencies.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.helpers import ROOT, metrics

pytestmark = pytest.mark.cluster
KERNEL_TESTS = (
    "tests/policies/backends/test_compiled.py",
    "tests/policies/backends/test_compiled_normalizer.py",
    "tests/policies/backends/test_compiled_sets.py",
    "tests/learner/device/test_compiled.py",
    "tests/learner/device/test_compiled_targets.py",
    "tests/rollout/test_compiled_inference.py",
)


def run(*command, cwd, **variables):
    """All that the command printed."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, **output)
    assert not done.returncode, done.stdout
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The files of a fresh clone."""
    folder = tmp_path / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.mark.parametrize("form", ["wheel", "git", "no compiler"])
def test_an_installed_copy_trains(form, source, tmp_path):
    package, home = source, tmp_path / "venv"
    if form == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (package,) = source.glob("dist/*.whl")
    elif form == "git":
        who = "-c", "user.name=test", "-c", "user.email=test@localhost"
        for command in ("init", "-q"), ("add", "."), (*who, "commit", "-qm", "test"):
            run("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"

    venv.create(home)
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin/python"
    offline = "--no-index", "--no-build-isolation", "--no-deps", "--ignore-installed"
    compiler = {"CC": str(tmp_path / "absent")} if form == "no compiler" else {}
    run(python, "-m", "pip", "install", *offline, package, cwd=tmp_path, **compiler)
    shutil.rmtree(source)

    where = run(python, "-c", "import learner; print(learner.__file__)", cwd=tmp_path)
    assert where.startswith(str(site))
    workers = "--workers=0" if form == "git" else "--workers=1"  # it installs what the wheel does
    arguments = "train", "ppo", "CartPole-v1", "--steps", "5000", workers, "--out", "run"
    log = " ".join(run(home / "bin/rollick", *arguments, cwd=tmp_path).split())
    assert metrics(tmp_path / "run")[-1]["steps"] >= 5000
    if compiler:
        assert "The plain torch back end runs" in log and "install a C compiler" in log
    else:
        assert "The back end is compiled" in log


def test_the_kernels_pass_their_tests_under_address_sanitizer(source):
    """AVX-512 is emulated, so that its code is tested on any CPU."""
    compiler = source / "quick-gcc"  # the last level counts, and -O3 takes three times as long
    compiler.write_text('#!/bin/sh\nexec gcc "$@" -O1\n')
    compiler.chmod(0o755)
    flags = {"CC": str(compiler), "LDFLAGS": "-fsanitize=address"}
    flags["CFLAGS"] = "-fsanitize=address -DEMULATE_AVX512"
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source, **flags)
    assert b"__asan_report" in next(source.glob("policies/backends/_kernels*.so")).read_bytes()
    names = "libasan.so", "libstdc++.so"  # the first must find the second's exceptions
    libraries = [run("gcc", f"-print-file-name={name}", cwd=source).strip() for name in names]
    sanitized = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    run(sys.executable, "-m", "pytest", "--capture=no", *KERNEL_TESTS, cwd=source, **sanitized)
