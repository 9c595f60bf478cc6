"""This process and its files: threads, signals and paths."""
