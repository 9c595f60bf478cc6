"""Sweeps: many runs from one settings file. `rollick.sweep.tuning` gives them to Ray Tune."""
