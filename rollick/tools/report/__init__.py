"""`rollick report`: plays a run, checks it, and writes one page."""
