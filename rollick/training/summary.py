"""Summary statistics of a set of episodes. The driver uses this, so it imports no torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from policies.spec import EnvSpec
from rollick.training.intervals import around, margins_of_episodes
from rollout.envs.returned import SCENARIO
from rollout.episodes import Episode, by_team
from rollout.limits import Limits, costs_of, limit_excess


def summarize(
    env_spec: EnvSpec, played: Sequence[Episode], limits: Limits | None = None
) -> dict[str, Any]:
    played = sorted(played, key=lambda episode: episode.number)
    scores = [episode.own_return for episode in played]
    low, high = _interval([episode._replace(shared=None) for episode in played])
    result: dict[str, Any] = {
        "return_mean": fmean(scores),
        "return_std": pstdev(scores),
        "length_mean": fmean(episode.length for episode in played),
        "episodes": len(played),
        "low": low,
        "high": high,
        "returns": scores,
        "lengths": [episode.length for episode in played],
    }
    if played[0].shared is not None:
        result["total_return_mean"] = fmean(episode.score for episode in played)
        result["total_low"], result["total_high"] = _interval(played)
    if crashed := sum(episode.crashed for episode in played):
        result["crashed"] = crashed / len(played)
    if results := [episode.result for episode in played if episode.result is not None]:
        for name, outcome in ("wins", 1), ("draws", 0.5), ("losses", 0):
            result[name] = results.count(outcome) / len(results)
    elif env_spec.kind != "single" and not env_spec.pooled:
        means = map(fmean, zip(*(episode.returns for episode in played), strict=True))
        result["return_by_agent"] = dict(zip(map(str, env_spec.agents), means, strict=True))
    for group in sorted({episode.group for episode in played if episode.group}):
        own = [one.own_return for one in played if one.group == group]
        result[f"{group}/return_mean"] = fmean(own)
    if limits:
        result |= _costs(played, limits)
    return result | info_means(episode.info for episode in played)


def _costs(played: Sequence[Episode], limits: Limits) -> dict[str, Any]:
    found: dict[str, Any] = {"limits": dict(limits)}
    for name in limits:
        costs = costs_of(played, name)
        low, high = around(fmean(costs), margins_of_episodes(costs))
        found |= {f"{name}_mean": fmean(costs), f"{name}_low": low, f"{name}_high": high}
    means = {name: found[f"{name}_mean"] for name in limits}
    return found | {"limit_excess": limit_excess(means, limits)}


def _interval(played: Sequence[Episode]) -> tuple[float | None, float | None]:
    margins = margins_of_episodes([one.score for one in by_team(played)])
    return around(fmean(one.score for one in played), margins)


def info_means(infos: Iterable[Mapping[str, float] | None]) -> dict[str, float]:
    """Each key's mean over the episodes that gave it. A flag, which is only ever 0 or 1, is false
    where it is missing, so its mean is its share of all episodes. Another number that some episodes
    lack also gets the share that gave it.
    """
    infos, found = list(infos), defaultdict(list)
    for key, value in (item for info in infos if info for item in info.items()):
        if not key.startswith(f"{SCENARIO}="):  # there may be thousands
            found[key].append(value)
    means = {}
    for key, values in sorted(found.items()):
        is_flag = set(values) <= {0, 1}
        means[f"info_{key}"] = sum(values) / len(infos) if is_flag else fmean(values)
        if not is_flag and len(values) < len(infos):
            means[f"info_{key}_given"] = len(values) / len(infos)
    return means
