"""Episodes that terminate at a step that the observation does not show.

A critic cannot tell their last steps from the others, so its targets contradict each other.
`watch` finds such a horizon, and `shaping` then takes the time's share out of the targets.
`shown` is for the opposite: a truncation at a step that the observation does show.
"""
