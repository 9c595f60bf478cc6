"""Makes up a shop's logs of discounts, with the probability of each, and has a rule to compare.

python examples/offers.py week1.csv week2.csv
"""

import csv
import random
import sys

DISCOUNTS = {"none": 0, "small": 2, "large": 5}


def members_only(row):
    return {"offer": "small" if row["member"] == "yes" else "none"}


def decisions(count, rng):
    """A discount wins over a new customer, and is wasted on a regular one."""
    for _ in range(count):
        visits, member = rng.randrange(10), rng.choice(["yes", "no"])
        usual = members_only({"member": member})["offer"]
        chances = {offer: 0.6 if offer == usual else 0.2 for offer in DISCOUNTS}
        (offer,) = rng.choices(list(chances), list(chances.values()))
        buys = rng.random() < visits / 10 + DISCOUNTS[offer] * (1 - visits / 10) / 6
        yield visits, member, offer, chances[offer], buys * (10 - DISCOUNTS[offer])


if __name__ == "__main__":
    for seed, path in enumerate(sys.argv[1:]):
        with open(path, "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["visits", "member", "offer", "chance", "profit"])
            writer.writerows(decisions(5000, random.Random(seed)))
