"""The user's Python code: finding it, storing it, and sending it to other nodes."""
