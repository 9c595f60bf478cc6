"""The command `rollick import`. It imports nothing heavy until it runs."""

import importlib.util
from typing import Any

import click

from policies.errors import UsageError


def _columns(name: str, text: str, metavar: str = "COLUMNS", required: bool = False) -> Any:
    return click.option(f"--{name}", metavar=metavar, required=required, help=text)


@click.command("import")
@click.argument("table")
@_columns("observation", "What was known before the action.", required=True)
@_columns("action", "What was done. Text and a few whole numbers are choices.", required=True)
@_columns("reward", "What the action earned.", "COLUMN", required=True)
@_columns("episode", "The same in all rows of an episode. Without it, each row is one.", "COLUMN")
@click.option(
    "--ends",
    type=click.Choice(["cut", "terminated"]),
    help="How all episodes end: the log stops while they go on, or no reward can follow.",
)
@_columns("terminated", "True where an episode really ended. Others count as cut.", "COLUMN")
@_columns("time", "What to sort an episode's rows by.", "COLUMN")
@_columns("mask", "For each choice, whether it was legal. They are named like legal_CHOICE.")
@_columns("propensity", "The probability with which the logged action was chosen.", "COLUMN")
@_columns("categories", "Those whose numbers are only labels.")
@_columns("continuous", "Actions that are amounts, although they are whole numbers.")
@click.option("--decimal-comma", is_flag=True, help="Read 0,5 as a half, as with semicolons.")
@click.option("--out", metavar="FILE", required=True, help="The file of episodes to write.")
def import_table(**options: Any) -> None:
    """Turn a CSV or Parquet table, with one row for each step, into data to learn from.

    COLUMNS is a list with commas, or a pattern such as 'x_*'.
    With --episode, say how episodes end, by --ends or --terminated.
    """
    if not importlib.util.find_spec("pyarrow"):
        raise UsageError("`import` needs pyarrow. Install Rollick's `tables` extra.")
    from rollick.demos.importing import import_table

    click.echo("\n".join(import_table(**options)))
