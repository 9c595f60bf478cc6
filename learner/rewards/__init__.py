"""Reward signals, and the streams that they add to the environment's reward."""
