"""Faster CPU forms of the networks. Tests hold each one to its plain form."""
