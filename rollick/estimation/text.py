"""Estimates in words."""

from collections.abc import Mapping
from typing import Any

CAVEAT = "It holds only if the observations show all that the logged actions depended on."


def as_text(result: Mapping[str, Any]) -> str:
    if result["method"] == "fitted_q":
        lines = [
            "Estimated return {return_mean:.4g}, discounted by {gamma:g}, and likely from "
            "{low:.4g} to {high:.4g}.",
            "Logged return {logged_return_mean:.4g} in the same terms, and "
            "{logged_undiscounted_return_mean:.4g} undiscounted.",
            "Of {episodes:,} episodes, {cut_episodes:,} were cut, and count as going on.",
        ]
    else:
        lines = ["Return {return_mean:.4g}, undiscounted, in {episodes:,} logged episodes."]
        if result["method"] == "doubly_robust":
            lines = [
                "Estimated return {return_mean:.4g}, undiscounted and doubly robust.",
                "Logged return {logged_return_mean:.4g}. The {episodes:,} episodes count as "
                "{effective_sample_size:,.0f} of this policy.",
            ]
        if result["low"] is not None:
            lines[0] += " Its 95% interval is from {low:.4g} to {high:.4g}."
        if result["cut_episodes"]:
            lines.append(
                "{cut_episodes:,} episodes were cut, and count as far as they were logged."
            )
    if result["method"] != "logged":
        lines.append("The policy takes the logged action in {agreement:.0%} of the steps.")
    verdict = ["Do not trust this estimate.", *result["doubts"]] if result["doubts"] else []
    if result["method"] == "fitted_q":
        verdict = [*(verdict or ["It serves to rank policies."]), CAVEAT]
    return "\n".join([*(line.format(**result) for line in lines), " ".join(verdict)]).rstrip()
