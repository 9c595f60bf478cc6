"""A cheap continuous task in torch, in the protocol of rsl_rl. Both sides step this same class."""

import torch


class PointMasses:
    """Each mass is pushed towards a goal of its own, in three dimensions."""

    num_actions, max_episode_length, cfg = 3, 50, None

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.state = self.new_states()
        self.episode_length_buf = torch.randint(self.max_episode_length, [num_envs], device=device)

    def new_states(self):
        """A position, a velocity and a goal."""
        return torch.rand(self.num_envs, 9, device=self.device) * 2 - 1

    def get_observations(self):
        return {"policy": self.state}

    def step(self, actions):
        (position, velocity, goal), push = self.state.split(3, dim=1), actions.clamp(-1, 1)
        velocity = 0.9 * velocity + 0.3 * push
        position = position + 0.1 * velocity
        rewards = -(position - goal).norm(dim=1) - 0.01 * push.square().sum(1)
        self.episode_length_buf += 1
        done = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf *= ~done
        moved = torch.cat([position, velocity, goal], dim=1)
        self.state = torch.where(done[:, None], self.new_states(), moved)
        return self.get_observations(), rewards, done, {"time_outs": done}
