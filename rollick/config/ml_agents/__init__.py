"""The trainer files of ML-Agents, read as Rollick's settings."""
