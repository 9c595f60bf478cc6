"""The command `rollick sweep`. It imports nothing heavy until it runs."""

import importlib.util
from pathlib import Path
from typing import Any

import click

from policies.errors import UsageError

EXTRA = "pandas", "pyarrow", "fsspec", "matplotlib"


@click.command()
@click.argument("file", metavar="FILE.yaml")
@click.option("--out", metavar="DIR", required=True, help="The folder for trials and results.")
def sweep(file: str, out: str, settings: dict[str, Any]) -> None:
    """Train with many settings and seeds, and rank them.

    FILE is a settings file with a section such as `sweep: {seeds: [0, 1], grid: {lr: [1e-3,
    3e-4]}}`. The same command continues a sweep that was stopped.
    """
    from rollick.output import console
    from rollick.sweep.schema import read_sweep

    console.speak_up()
    base, section = read_sweep(path := Path(file).expanduser(), settings)
    if missing := [name for name in EXTRA if not importlib.util.find_spec(name)]:
        raise UsageError(f"A sweep needs {missing[0]}: install Rollick with its `sweep` extra.")
    from rollick.config.files import naming_lines
    from rollick.sweep.folder import SweepFolder
    from rollick.sweep.manifest import begun_in
    from rollick.sweep.running import run_sweep
    from rollick.sweep.trials import plan_sweep

    folder = SweepFolder(out)
    with naming_lines([path], settings):
        planned = plan_sweep(base, section, begun_in(folder))
    run_sweep(planned, folder, click.echo)
