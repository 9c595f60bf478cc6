"""Settings: reading, checking and resolving them."""
