"""Finding and loading the user's environments and code."""
