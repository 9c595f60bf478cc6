"""Estimates returns from logged episodes, where there is no simulator to play in."""
