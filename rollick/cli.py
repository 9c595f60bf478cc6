"""The command line. It imports nothing heavy until a command needs it."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import rollick
from rollick.demos.command import import_table
from rollick.output import endings, pipes
from rollick.runtime.head_start import importing_for_actors, server
from rollick.serving.command import serve
from rollick.sweep.command import sweep
from rollick.system.interrupts import INTERRUPTED
from rollick.system.process import import_quickly, import_torch, keep_freed_memory
from rollick.system.shadowing import refuse_shadows

FAILED, MISTAKE = 1, 2


def _options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _assignments(_context: Any, _option: Any, texts: Sequence[str]) -> dict[str, Any]:
    """Keys stay dotted, so that `env_args.a.b` changes only `b` of a stored `a`."""
    if not texts:
        return {}
    from rollick.config.files import read_assignment

    settings: dict[str, Any] = {}
    for key, value in (item for text in texts for item in read_assignment(text).items()):
        earlier = settings.pop(key, None)
        both_sections = isinstance(earlier, dict) and isinstance(value, dict) and "." not in key
        settings[key] = earlier | value if both_sections else value
    return settings


_env = click.option("--env", help="The environment, in place of the run's own or for a script.")
_best = click.option("--best", is_flag=True, help="Take the run's best policy, not its latest.")
_trust = click.option(
    "--trust",
    is_flag=True,
    help="Run the code that the run names or holds, and remember it.",
)
_greedy = click.option(
    "--greedy/--sample",
    default=None,
    help="Take the likeliest actions, or draw them. By default a run plays in its own mode.",
)
_opponent = click.option(
    "--opponent", metavar="POLICY", help="In a game of two, who takes the other seat."
)
_set = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_assignments,
    help="A setting.",
)
_playing = _options(
    click.option("--seed", default=0, type=click.IntRange(0, 2**63 - 1), show_default=True),
    _greedy,
    _best,
    _env,
    _set,
    _trust,
)
_training = _options(
    _set,
    click.option("--steps", metavar="N", help="Environment steps in all, such as 1e6."),
    click.option("--workers", metavar="N", help="Ray workers; 0 trains in this process."),
    _trust,
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A `sys.exit` in the user's code must not pass for one of our exit statuses."""
        try:
            return super().invoke(ctx)
        except endings.CallbackExit as error:
            sys.exit(FAILED if error.code else 0)
        except SystemExit as error:
            raise endings.exit_as_error(error) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(rollick.__version__)
def cli() -> None:
    """Reinforcement learning on Ray, from a laptop to a cluster."""


@cli.command()
@click.argument("algo", metavar="ALGO|FILE.yaml")
@click.argument("env", required=False)
@click.option("--env", "named_env", metavar="ENV", help="The same as ENV.")
@click.option("--config", metavar="FILE", help="A YAML file of settings.")
@_training
@click.option("--seed", metavar="N", help="The random seed.")
@click.option("--out", metavar="DIR", help="The run folder; by default a new one under runs/.")
@click.option("--resume", is_flag=True, help="Continue the run in --out, if there is one.")
def train(
    algo: str | None,
    env: str | None,
    named_env: str | None,
    config: str | None,
    settings: dict[str, Any],
    resume: bool,
    trust: bool,
    **options: Any,
) -> None:
    """Train a policy, as in: rollick train ppo CartPole-v1

    ENV is a Gymnasium id, module:callable, path/to/file.py:callable or unity:PATH.
    FILE.yaml may be an ML-Agents trainer file.
    With --set data=FILE, bc, offline_iql and cql need none.
    Options override --set, which overrides the file.
    """
    if env and named_env:
        raise click.UsageError("Give the environment once, as ENV or with --env.")
    files = [Path(config).expanduser()] if config else []
    if algo and algo.lower().endswith((".yaml", ".yml")):
        files, algo = [Path(algo).expanduser(), *files], None
    # The actors' imports take longest, so they begin before the settings are read.
    click.get_current_context().with_resource(importing_for_actors(str(options["workers"]) != "0"))
    import_quickly("rollick.algorithms.resolve")
    from rollick.algorithms import resolve
    from rollick.config.files import naming_lines, read_settings
    from rollick.config.validation import given_settings

    # A mistyped setting is answered before anything slow is imported.
    given = given_settings(settings, algo=algo, env=env or named_env, **options)
    with naming_lines(files, given):
        checked, env, translation = resolve.check_layers([*map(read_settings, files), given])
    if "workers" in checked.model_fields_set and not checked.workers:  # else only actors need it
        server.stop()
        import_torch()
    import_quickly("rollick.api")
    values = translation.as_given() if translation else checked.to_dict(given_only=True)
    with naming_lines(files if translation else [], given):  # some keys are refused by the build
        result = rollick.train(env=env, settings=values, resume=resume, trust=trust)
    click.echo(f"Run folder: {result.out}")


@cli.command()
@click.argument("run", metavar="DIR")
@_training
@_env
def resume(run: str, **options: Any) -> None:
    """Continue a run from its last checkpoint."""
    result = rollick.resume(run, **options)
    click.echo(f"Run folder: {result.out}")


@cli.command("eval")
@click.argument("run", metavar="POLICY")
@click.option("--episodes", default=10, type=click.IntRange(1), show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--data", metavar="FILE", help="Estimate the return from these logged episodes.")
@_opponent
@_playing
def evaluate(run: str, as_json: bool, **options: Any) -> None:
    """Play episodes with a policy and print its return.

    POLICY is a run folder, a script as path/to/file.py:policy, or random.
    A run with no environment gets an estimate from its data instead.
    """
    with contextlib.redirect_stdout(sys.stderr):  # whatever the environment prints
        result = rollick.evaluate(run, **options)
    if as_json:
        click.echo(json.dumps(result))
    elif "doubts" in result:
        from rollick.estimation.text import as_text

        click.echo(as_text(result))
    else:
        _show(result)


@cli.command()
@click.argument("names", metavar="POLICY...", nargs=-1, required=True)
@click.option("--episodes", default=100, type=click.IntRange(1), show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option("--data", metavar="FILE", help="Estimate the returns from these logged episodes.")
@click.option(
    "--metric", "metrics", metavar="NAME", multiple=True, help="Also show this number of `info`."
)
@_opponent
@_playing
def compare(as_json: bool, data: str | None, metrics: Sequence[str], **options: Any) -> None:
    """Play runs and scripts on the same episodes, and print a table."""
    if data and metrics:
        raise click.UsageError("Logs have no `info`. Leave out --metric, or --data.")
    if data:
        return _compare_on_logs(as_json, data, **options)
    from rollick.tools.compare import as_text, compare

    with contextlib.redirect_stdout(sys.stderr):
        rows = compare(metrics=metrics, **options)
    click.echo(json.dumps(rows) if as_json else as_text(rows))


def _compare_on_logs(as_json: bool, data: str, episodes: int, **options: Any) -> None:
    from rollick.tools.compare_logs import as_text, compare

    with contextlib.redirect_stdout(sys.stderr):
        rows = compare(data=data, **options)
    click.echo(json.dumps(rows) if as_json else as_text(rows))


@cli.command()
@click.argument("run", metavar="POLICY")
@click.option("--episodes", default=10, type=click.IntRange(1), show_default=True)
@click.option("--out", metavar="FILE", required=True, help="The demonstrations file to write.")
@_playing
def record(run: str, out: str, **options: Any) -> None:
    """Write a policy's play as demonstrations."""
    _show(rollick.record(run, out=out, **options))


@cli.command()
@click.argument("run", metavar="POLICY")
@click.option("--out", metavar="FILE", required=True, help="A .gif or .mp4 file.")
@click.option("--episodes", default=1, type=click.IntRange(1), show_default=True)
@click.option("--frames", default=1200, type=click.IntRange(1), show_default=True, help="At most.")
@_opponent
@_playing
def watch(**options: Any) -> None:
    """Film a policy."""
    from rollick.tools.watch import watch

    click.echo(f"Wrote {watch(**options)}")


@cli.command()
@click.argument("runs", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", required=True, help="A .png, .svg or .pdf file.")
@click.option("--x", default="steps", type=click.Choice(["steps", "time"]), show_default=True)
@click.option("--metric", default="return_mean", show_default=True, help="A key of the metrics.")
def plot(**options: Any) -> None:
    """Draw learning curves, with the spread over seeds."""
    from rollick.tools.plot import plot

    click.echo(f"Wrote {plot(**options)}")


@cli.command()
@click.argument("run", metavar="DIR")
@click.option("--out", metavar="FILE", help="An .html file.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--rule",
    "rules",
    multiple=True,
    metavar="POLICY",
    help="A script to compare with, as path/to/file.py:policy. It may be repeated.",
)
@click.option("--episodes", type=click.IntRange(2), help="By default about 100 of each.")
@_opponent
@_playing
def report(out: str | None, as_json: bool, **options: Any) -> None:
    """Write one HTML page on a run: what is wrong with it, and how its policy plays."""
    if not (out or as_json):
        raise click.UsageError("Give --out FILE.html for the page, or --json, or both.")
    from rollick.tools.report.command import as_data, as_text, report

    with contextlib.redirect_stdout(sys.stderr):
        found = report(out=out, **options)
    click.echo(json.dumps(as_data(found)) if as_json else f"{as_text(found)}\nWrote {out}")


@cli.command()
@click.argument("run", metavar="DIR")
@click.option("--out", metavar="FILE", required=True, help="An .onnx file.")
@click.option(
    "--format",
    "layout",
    default="onnx",
    type=click.Choice(["onnx", "unity"]),
    help="With unity, a model for the Behavior Parameters of ML-Agents.",
)
@_best
@_greedy
@_trust
def export(**options: Any) -> None:
    """Write a run's policy as ONNX."""
    from rollick.tools.export import export

    for path, signature in export(**options).items():
        click.echo(f"Wrote {path}, which {signature}.")


@cli.command()
@click.argument("env")
@_set
def check(env: str, settings: dict[str, Any]) -> None:
    """Show what Rollick sees in an environment, and what is wrong with it.

    --set takes env_args.NAME, wrappers, constraints.NAME and other settings of the environment.
    A fault gives the exit status 1.
    """
    from rollick.algorithms import resolve
    from rollick.config import credentials
    from rollick.config.nested import merge
    from rollick.loading.env_settings import choose_env
    from rollick.output import console
    from rollick.tools.check import EnvCheck

    checked = resolve.check_for_env(merge(settings))
    chosen = choose_env(env, checked.env_args, checked.wrappers)
    console.speak_up()
    chosen.announce()
    found = EnvCheck(chosen.source, checked).run()
    click.echo(credentials.hidden(found.report()))
    raise click.exceptions.Exit(FAILED if found.faults else 0)


cli.add_command(import_table)
cli.add_command(_set(sweep))
cli.add_command(_options(_trust, _set, _env, _best, _greedy)(serve))


def _show(result: dict[str, Any]) -> None:
    click.echo(
        "Return {return_mean:.5g} (deviation {return_std:.3g}) and length {length_mean:.5g}, "
        "over {episodes} episodes.".format(**result)
    )
    if result.get("total_return_mean") not in (None, result["return_mean"]):
        click.echo("With group rewards the return is {total_return_mean:.5g}.".format(**result))
        result = result | {"low": result["total_low"], "high": result["total_high"]}
    if result["low"] is not None:
        click.echo("The mean's 95% interval is {low:.5g} to {high:.5g}.".format(**result))
    elif result["episodes"] > 1:
        click.echo("All returns are equal, so they give no interval.")
    for agent, mean in result.get("return_by_agent", {}).items():
        click.echo(f"  {agent}: {mean:.5g}")
    if "wins" in result:
        click.echo("Wins {wins:.1%}, draws {draws:.1%}, losses {losses:.1%}.".format(**result))
    if limits := result.get("limits"):
        from rollout.limits import breaks

        for name, limit in limits.items():
            verb = "breaks" if breaks(mean := result[f"{name}_mean"], limit) else "keeps"
            click.echo(f"{name}_mean is {mean:.5g}, which {verb} its limit of {limit:g}.")
    for key in (key for key in result if key.startswith("info_")):
        click.echo(f"  {key}: {result[key]:.5g}")


def _exit(status: int, message: object) -> None:
    from rollick.config.credentials import hidden

    click.echo(f"Error: {hidden(str(message))}", err=True)
    sys.exit(status)


def _plain_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    """Gymnasium's come in colour, and with a prefix of their own."""
    return f"Warning: {click.unstyle(str(message)).removeprefix('WARN: ')}\n"


def main() -> None:
    pipes.guard_standard_streams()
    keep_freed_memory()
    sys.path.append(os.getcwd())  # for module:callable, as under `python -m`
    warnings.formatwarning = _plain_warning
    try:
        refuse_shadows()
    except ImportError as error:
        _exit(MISTAKE, error)
    try:
        sys.exit(cli.main(prog_name="rollick", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (KeyboardInterrupt, click.Abort):
        sys.exit(INTERRUPTED)
    except rollick.UsageError as error:
        _exit(MISTAKE, error)
    except rollick.RunError as error:
        _exit(FAILED, error)
