"""The driver: it plans a run, builds its parts, and keeps them working."""
