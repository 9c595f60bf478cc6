"""Prints pip constraints that pin every library to the lowest version in pyproject.toml.

torch stays at its tested version, because its older builds are gigabytes to download.
"""

import re
import tomllib
from pathlib import Path

root = Path(__file__).parent.parent
project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for name, version in re.findall(r"^([\w-]+)(?:\[.*\])?>=([\d.]+)", "\n".join(group), re.M):
        if name != "torch":
            print(f"{name}=={version}")
print(*re.findall(r"^torch==.*", (root / "constraints.txt").read_text(), re.M))
