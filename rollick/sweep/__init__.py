"""Sweeps: many runs from one settings file. `rollick.runtime.tuning` gives them to Ray Tune."""
