"""Our estimates beside those of Open Bandit Pipeline, on the sample in its package.

The Open Bandit Dataset is ZOZO's (Saito et al. 2020): clicks on fashion items, logged both under
Thompson sampling and under uniform choice.
"""

import logging
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from obp.ope import DoublyRobust, InverseProbabilityWeighting, RegressionModel
from sklearn.linear_model import LogisticRegression

import rollick
from benchmarks.estimates import imported

FEATURES = [f"user_feature_{index}" for index in range(4)]


def by_place(row):
    """A fixed item for each of the three places."""
    return (0, 13, 23)[row["position"] - 1]


def theirs(table, policy):
    items, place = table.item_id.max() + 1, table.position.to_numpy() - 1
    chances = np.full((len(table), items, 3), 1 / items)
    if policy is by_place:
        chances[:] = np.eye(items)[:, [by_place({"position": k}) for k in (1, 2, 3)]]
    logs = {"action": table.item_id.to_numpy(), "reward": table.click.to_numpy(), "position": place}
    model = RegressionModel(LogisticRegression(), n_actions=int(items), len_list=3)
    context = pd.get_dummies(table[FEATURES]).to_numpy(float)
    fitted = model.fit_predict(context, n_folds=2, random_state=0, **logs)
    logs |= {"pscore": table.propensity_score.to_numpy(), "action_dist": chances}
    weighted = InverseProbabilityWeighting().estimate_policy_value(**logs)
    robust = DoublyRobust().estimate_policy_value(estimated_rewards_by_reg_model=fitted, **logs)
    return weighted, robust


def ours(table, policy, folder):
    observed = ",".join([*FEATURES, "position"])
    columns = {"observation": observed, "action": "item_id", "reward": "click"}
    columns |= {"propensity": "propensity_score", "categories": f"{observed},item_id"}
    return rollick.evaluate(policy, data=imported(table, Path(folder, "data"), **columns))


def main():
    logging.basicConfig(level=logging.WARNING)
    print("| Logs | Policy | Weighted: ours | obp | Doubly robust: ours | obp | Counts as |")
    print("|---|---|---|---|---|---|---|")
    for logger in ("bts", "random"):
        table = pd.read_csv(files("obp") / f"dataset/obd/{logger}/men/men.csv", index_col=0)
        for name, policy in ("uniform", "random"), ("fixed items", by_place):
            with tempfile.TemporaryDirectory() as folder:
                found = ours(table, policy, folder)
            weighted, robust = theirs(table, policy)
            interval = "{return_mean:.5f} ({low:.5f} to {high:.5f})".format(**found)
            cells = logger, name, f"{found['importance_sampling_mean']:.6f}", f"{weighted:.6f}"
            cells += interval, f"{robust:.5f}", f"{found['effective_sample_size']:,.0f}"
            print(f"| {' | '.join(cells)} |", *found["doubts"], flush=True)


if __name__ == "__main__":
    main()
