"""Writes made-up logs of shops whose managers order by habit: python examples/shop_logs.py FILE"""

import csv
import sys

import numpy as np

ORDERS = {"nothing": 0, "box": 4, "pallet": 10}
DEMAND = {"winter": 7, "summer": 2}
SHOPS, WEEKS = 300, 20

rng = np.random.default_rng(0)
with open(sys.argv[1], "w", newline="") as file:
    table = csv.writer(file)
    table.writerow(["shop", "week", "season", "stock", "order", "profit", "closed"])
    for shop in range(SHOPS):
        stock, season, habit = 0, rng.choice(list(DEMAND)), rng.dirichlet([2, 2, 2])
        for week in range(WEEKS):
            order = rng.choice(list(ORDERS), p=habit)
            sold = min(stock + ORDERS[order], rng.poisson(DEMAND[season]))
            left = min(stock + ORDERS[order] - sold, 20)
            profit = 3 * sold - ORDERS[order] - 0.25 * left
            table.writerow([shop, week, season, stock, order, profit, week == WEEKS - 1])
            stock = left
