"""Settings: their schemas, and reading, checking and storing them."""
