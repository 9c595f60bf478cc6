"""Writes demand.csv: three years of made-up daily sales, with weekdays, seasons and promotions."""

import csv
import datetime
from pathlib import Path

import numpy as np

BY_WEEKDAY = 0.7, 0.7, 0.8, 0.9, 1.3, 1.8, 0.8

rng = np.random.default_rng(0)
with Path(__file__).with_name("demand.csv").open("w", newline="") as file:
    table = csv.writer(file, lineterminator="\n")
    table.writerow(["date", "promotion", "demand"])
    for day in range(1095):
        date = datetime.date(2021, 1, 1) + datetime.timedelta(day)
        promotion = int(rng.random() < 0.1)
        season = 1 + 0.25 * np.sin(2 * np.pi * day / 365)
        mean = 10 * season * BY_WEEKDAY[date.weekday()] * (1 + promotion)
        table.writerow([date, promotion, rng.poisson(mean)])
