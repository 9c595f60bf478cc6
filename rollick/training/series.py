"""How many rollouts in a row to ask of a worker that feeds a replay.

A round trip through Ray costs milliseconds, which is more than a short rollout of a quick
simulator does. A series gets as many updates as its rollouts would, one at a time.
"""

from rollick.config.schema import Settings
from rollick.training.metrics import Metrics

# A series should keep its worker, or else the learner, busy for this long.
WORTH_A_CALL_S = 0.025
# All workers' series together are at most this share of the steps so far.
LARGEST_SHARE = 1 / 16


def series_length(
    settings: Settings, metrics: Metrics, delivered: int, under_way: int, workers: int
) -> int:
    """`delivered` rollouts have been counted in `metrics`, and `under_way` more are asked for.

    A series ends near the next step at which the run saves, evaluates or ends.
    """
    gathering_s = metrics.spent.get("stepping_s", 0) + metrics.spent.get("acting_s", 0)
    if not (settings.workers and delivered and gathering_s):
        return 1
    each_s = max(gathering_s, metrics.spent.get("learning_s", 0)) / delivered
    rows = settings.envs_per_worker * settings.unroll
    planned = metrics.sent + under_way * rows
    intervals = filter(None, (settings.checkpoint_every_steps, settings.eval.every_steps))
    left = min([settings.steps - planned, *(every - planned % every for every in intervals)])
    most_steps = min(left, LARGEST_SHARE * metrics.sent / workers)
    return max(int(min(WORTH_A_CALL_S / each_s, most_steps / rows)), 1)
