"""Environments that the learning rows need."""

import gymnasium


class NoIllegalActions(gymnasium.Wrapper):
    """Ends the run at the first action that the mask forbade."""

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        self.mask = info["action_mask"].copy()
        return obs, info

    def step(self, action):
        if not self.mask[action]:
            raise AssertionError(f"action {action} is illegal under {self.mask}")
        *outcome, info = super().step(action)
        self.mask = info["action_mask"].copy()
        return *outcome, info


def strict_taxi():
    return NoIllegalActions(gymnasium.make("Taxi-v4"))
