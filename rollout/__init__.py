"""What gathers: environment adapters, the batch and the worker. Internal."""
