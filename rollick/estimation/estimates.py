"""Estimates runs, scripts and the logging policy on the same logs, and all in the same terms."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.agent import restore_model
from rollick.demos.fingerprints import Fingerprint
from rollick.estimation import choices, doubly_robust, fitted
from rollick.estimation.choices import Choices
from rollick.estimation.doubly_robust import Terms, Weights
from rollick.estimation.logs import LogFiles, Logs
from rollick.store.checkpoints import Checkpoint
from rollick.training.intervals import Margins, around, margins_of_episodes
from rollout.process_state import ProcessState
from rollout.scripts import Script

LOGGED = "logged"
USUAL_GAMMA = 0.99
TRAINED_ON_THEM = (
    "The policy learned from these logs, so their luck counts in its favour. Give other logs in "
    "--data."
)

# None stands for the policy that made the logs.
Player = Checkpoint | Script | None


class Estimate(NamedTuple):
    """`result` has the keys of docs/estimates.md. Its mean is that of `terms`, if there are any."""

    result: dict[str, Any]
    margins: Margins | None
    terms: Terms | None


class _Replayed(NamedTuple):
    player: Checkpoint | Script
    logs: Logs
    choices: Choices
    weights: Weights | None

    @property
    def is_weighable(self) -> bool:
        return bool(self.weights and self.weights.effective_sample_size >= doubly_robust.FEWEST)


def estimate(player: Player, data: str, seed: int) -> dict[str, Any]:
    return estimates([player], data, seed)[0].result


def compare(players: Mapping[str, Player], data: str, seed: int) -> list[dict[str, Any]]:
    """A row for each player, and one for the logging policy."""
    players = {**players, LOGGED: None}
    found = estimates(list(players.values()), data, seed)
    best = max(found, key=lambda one: one.result["return_mean"])
    rows = []
    for name, one in zip(players, found, strict=True):
        gap = one.result["return_mean"] - best.result["return_mean"]
        low, high = (0.0, 0.0) if one is best else _interval_of_gap(gap, one, best)
        rows.append(
            {"name": name, **one.result, "best": one is best, "difference": gap}
            | {"difference_low": low, "difference_high": high}
            | {"within_noise": one is not best and (high is None or high >= 0)}
        )
    return rows


def _interval_of_gap(gap: float, one: Estimate, best: Estimate) -> tuple[float | None, ...]:
    """Episode by episode, which removes the luck that both had, unless a doubt may undo that."""
    is_paired = not (one.result["doubts"] or best.result["doubts"])
    if is_paired and one.terms is not None and best.terms is not None:
        return around(gap, doubly_robust.margins_of_difference(one.terms, best.terms))
    if one.margins is None or best.margins is None:
        return None, None
    return (
        gap - one.margins.below - best.margins.above,
        gap + one.margins.above + best.margins.below,
    )


def estimates(players: Sequence[Player], data: str, seed: int) -> list[Estimate]:
    """Doubly robust, if the logs have propensities and say enough about every player."""
    policies, files = [one for one in players if one is not None], LogFiles(data)
    replayed = _on_the_same_steps([_replayed(one, files, seed) for one in policies], files, seed)
    logs = replayed[0].logs if replayed else files.in_spaces(files.spaces)
    if all(one.is_weighable for one in replayed):
        found = [_weighted(one, seed) for one in replayed]
        own = _of_the_logs(logs, logs.returns, 1.0, doubly_robust.cut_early(logs))
    else:
        runs = (one.trained_with for one in policies if isinstance(one, Checkpoint))
        gamma = next((one["gamma"] for one in runs if "gamma" in one), USUAL_GAMMA)
        found, returns = map(
            list, zip(*(_fitted(one, gamma, seed) for one in replayed), strict=True)
        )
        own = _of_the_logs(logs, returns[0], gamma, [])
    in_turn = iter(found)
    return [own if one is None else next(in_turn) for one in players]


def _seeded(seed: int) -> ProcessState:
    """Each player's estimate is then the same, alone or among others."""
    return ProcessState(seed % 2**32, ours=True)


def _on_the_same_steps(replayed: list[_Replayed], files: LogFiles, seed: int) -> list[_Replayed]:
    """Of a service's log, a run gets no step with a category that it does not know."""
    if len({len(one.logs.episode) for one in replayed}) <= 1:
        return replayed
    run = min(replayed, key=lambda one: len(one.logs.episode)).player
    spaces = run.env_spec if isinstance(run, Checkpoint) else None
    replayed = [
        _replayed(one.player, files, seed, spaces) if isinstance(one.player, Script) else one
        for one in replayed
    ]
    if len({len(one.logs.episode) for one in replayed}) > 1:
        raise UsageError(
            f"These runs know different categories, and so different steps of {files.name}. "
            "Compare each with `logged` and the scripts on its own."
        )
    return replayed


def _replayed(
    player: Checkpoint | Script, files: LogFiles, seed: int, spaces: EnvSpec | None = None
) -> _Replayed:
    with _seeded(seed):
        if isinstance(player, Script):
            logs = files.in_spaces(spaces or files.spaces)
            chosen = choices.of_script(player, logs, seed)
        else:
            logs = files.in_spaces(spaces := _sized_for(files, player.env_spec))
            (policy,) = restore_model(replace(player, env_spec=spaces)).policies.values()
            chosen = choices.of_policy(policy, logs, player.greedy)
    has_weights = logs.rows.propensity is not None and not logs.spec.continuous
    weights = doubly_robust.weights_of(logs, chosen) if has_weights else None
    return _Replayed(player, logs, chosen, weights)


def _sized_for(files: LogFiles, env_spec: EnvSpec) -> EnvSpec:
    """A policy takes sets of any size, so those of the logs may differ from training's."""
    if not any(part.kind == "set" for part in env_spec.parts):
        return env_spec
    return env_spec.with_sets_of(files.spaces)


def _weighted(one: _Replayed, seed: int) -> Estimate:
    assert one.weights
    with _seeded(seed + 1):
        terms, margins, weighted_mean, doubts = doubly_robust.estimate(
            one.logs, one.choices, one.weights
        )
    if isinstance(one.player, Checkpoint) and _learned_from(one.player, one.logs):
        doubts.append(TRAINED_ON_THEM)
    mean = float(terms.values.mean())
    result = _result("doubly_robust", mean, margins, one.logs, one.logs.returns, 1.0)
    result |= _of_the_choices(one) | {"importance_sampling_mean": weighted_mean, "doubts": doubts}
    return Estimate(result, margins, terms)


def _learned_from(run: Checkpoint, logs: Logs) -> bool:
    """By content, or by path: the logs may have changed since, and older runs have only that."""
    known = (Fingerprint(*one) for one in run.counters.get("learned_from", ()))
    if any(one.matches(logs.whole, logs.spec) for one in known):
        return True
    trained = run.trained_with
    sources = trained.get("data"), (trained.get("bc") or {}).get("demos")
    return any(one and os.path.realpath(one) == os.path.realpath(logs.name) for one in sources)


def _fitted(one: _Replayed, gamma: float, seed: int) -> tuple[Estimate, Tensor]:
    """With the logs' own returns in the same terms."""
    has_memory = isinstance(one.player, Checkpoint) and one.player.model_config.memory != "none"
    with _seeded(seed + 1):
        mean, margin, returns, doubts = fitted.estimate(one.logs, one.choices, gamma, has_memory)
    if one.weights and not one.is_weighable:
        doubts.append(
            "Hardly any logged episode follows the policy throughout, so the propensities cannot "
            "correct the fit."
        )
    margins = Margins(margin, margin)
    result = _result("fitted_q", mean, margins, one.logs, returns, gamma)
    return Estimate(result | _of_the_choices(one) | {"doubts": doubts}, margins, None), returns


def _of_the_logs(logs: Logs, returns: Tensor, gamma: float, doubts: list[str]) -> Estimate:
    margins = margins_of_episodes(returns.tolist())
    result = _result(LOGGED, float(returns.mean()), margins, logs, returns, gamma)
    result |= {"agreement": 1.0, "effective_sample_size": float(len(returns)), "doubts": doubts}
    return Estimate(result, margins, Terms(returns, returns.new_ones(len(returns)), returns))


def _of_the_choices(one: _Replayed) -> dict[str, Any]:
    return {
        "agreement": fitted.agrees(one.logs, one.choices)[one.logs.rows.live].float().mean().item(),
        "effective_sample_size": one.weights.effective_sample_size if one.weights else None,
    }


def _result(
    method: str, mean: float, margins: Margins | None, logs: Logs, returns: Tensor, gamma: float
) -> dict[str, Any]:
    low, high = around(mean, margins)
    return {
        "method": method,
        "return_mean": mean,
        "low": low,
        "high": high,
        "logged_return_mean": float(returns.mean()),
        "logged_undiscounted_return_mean": float(logs.returns.mean()),
        "gamma": gamma,
        "episodes": len(returns),
        "cut_episodes": len(returns) - int(logs.rows.terminated.sum()),
    }
