"""The parts from which an algorithm or a loss of your own is written. All of `__all__` is public.

Importing this module imports torch.
"""

from learner.algorithms.base import Loss, Samples
from learner.algorithms.off_policy import ReplayUpdate
from learner.algorithms.on_policy import OnPolicyUpdate
from learner.inputs import batch_mean
from learner.optimizer import ParameterGroup
from policies.config import Exploration
from policies.networks.critics import Critic
from policies.policy import Policy
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import OnPolicySettings, ReplaySettings

__all__ = [
    "Algorithm",
    "Critic",
    "Defaults",
    "Exploration",
    "Loss",
    "OnPolicySettings",
    "OnPolicyUpdate",
    "ParameterGroup",
    "Policy",
    "ReplaySettings",
    "ReplayUpdate",
    "Samples",
    "batch_mean",
]
