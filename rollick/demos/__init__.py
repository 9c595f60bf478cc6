"""Demonstrations: their file, how they are made, and how they are fitted to a run."""
