"""Another process runs the driver's code, whatever lies at the same paths by then."""

import os
import pickle
import py_compile
import subprocess
import sys

import pytest

from rollick.code import shipping, user_code

SIM = """
import importlib, pathlib, ship_helper
def pay():
    import ship_late.rule
    computed = importlib.import_module("ship_" + "levels.one")
    data = int(pathlib.Path(__file__).with_name("data.txt").read_text())
    return [+1, ship_helper.PAY, ship_late.rule.PAY, computed.PAY, data]
"""
NODE = """
import pathlib, pickle, sys
from rollick.code import shipping
bundle, pay = pickle.loads(sys.stdin.buffer.read())
for stale in sys.argv[1:]:
    sys.path.insert(0, stale)
shipping.unbundle(bundle, pathlib.Path.cwd())
print(pickle.loads(pay)())
"""


@pytest.mark.parametrize("stale", ["source", "bytecode"])
def test_a_node_with_older_files_runs_the_drivers(stale, tmp_path, monkeypatch):
    files = {"sim/ship_sim.py": SIM, "sim/ship_levels/__init__.py": ""}
    for name in ("lib/ship_helper.py", "lib/ship_late/rule.py", "sim/ship_levels/one.py"):
        files[name] = "PAY = +1"
    for name, text in (files | {"sim/data.txt": "7", "other/ship_helper.py": "PAY = -1"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        pay = user_code.find("env", f"{tmp_path}/sim/ship_sim.py:pay")[1]
        sent = pickle.dumps((shipping.bundle(()), pickle.dumps(pay)))
    finally:
        for name in [name for name in sys.modules if name.startswith("ship_")]:
            del sys.modules[name]

    for name, text in files.items():
        (path := tmp_path / name).write_text(text.replace("+1", "-1"))
        if stale == "bytecode":  # of the same size and time as the source
            os.utime(path, (1e9, 1e9))
            py_compile.compile(path)
            path.write_text(text)
            os.utime(path, (1e9, 1e9))
    command = [sys.executable, "-c", NODE, tmp_path / "other"]
    said = subprocess.check_output(command, input=sent, cwd=tmp_path)
    assert said.decode().strip() == "[1, 1, 1, 1, 7]"
