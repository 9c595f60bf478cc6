"""`rollick serve`: a policy as an HTTP service that logs its decisions."""
