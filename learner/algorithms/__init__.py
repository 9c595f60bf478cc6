"""The updates: one file for each."""
