"""What acts: the spec, the networks and the choice of actions. Internal."""
