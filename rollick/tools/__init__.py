"""The commands around a run: check, watch, plot and export. Internal."""
