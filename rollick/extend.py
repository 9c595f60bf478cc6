"""The parts from which an algorithm or a loss of your own is written. All of `__all__` is public.

Importing this module imports torch.
"""

from learner import losses
from learner.algorithms.base import Context, Loss, Minibatch, Samples
from learner.algorithms.lambda_returns import LambdaUpdate
from learner.algorithms.off_policy import ReplayUpdate
from learner.algorithms.offline import OfflineUpdate
from learner.algorithms.on_policy import OnPolicyUpdate
from learner.cloning import log_likelihood
from learner.inputs import batch_mean
from learner.optimizer import ParameterGroup
from learner.statistics import Stats
from policies.config import Exploration
from policies.distributions import squash
from policies.networks.critics import Critic
from policies.networks.layers import noisy_weights
from policies.policy import Inputs, Policy
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.config.schema import OfflineSettings, OnPolicySettings, ReplaySettings
from rollout.batch import Batch

__all__ = [
    "Algorithm",
    "Batch",
    "Context",
    "Critic",
    "Defaults",
    "Exploration",
    "Inputs",
    "LambdaUpdate",
    "Loss",
    "Minibatch",
    "OfflineSettings",
    "OfflineUpdate",
    "OnPolicySettings",
    "OnPolicyUpdate",
    "ParameterGroup",
    "Policy",
    "ReplaySettings",
    "ReplayUpdate",
    "Samples",
    "Stats",
    "batch_mean",
    "log_likelihood",
    "losses",
    "noisy_weights",
    "squash",
]
