"""What a new run plays before it learns: a trial of its actions' range, and its script."""

import dataclasses

from rollick.training import action_range, script_start
from rollick.training.plan import Plan


def with_opening(plan: Plan) -> Plan:
    """A start from another run has neither."""
    settings, inputs = plan.settings, plan.learner_inputs
    if inputs.policy:
        return plan
    script = script_start.find(settings, plan.algorithm)
    env_spec, spent = action_range.choose(settings, plan.algorithm, plan.env_spec, plan.source)
    action_range.rescale(inputs, plan.env_spec, env_spec)
    inputs = dataclasses.replace(inputs, spent=spent)
    if script:
        inputs = script_start.recorded(script, settings, env_spec, plan.source, inputs)
    if spent:
        narrow, env_spec = env_spec, action_range.around(inputs, env_spec)
        action_range.rescale(inputs, narrow, env_spec)
        action_range.announce(env_spec, spent)
    return dataclasses.replace(plan, env_spec=env_spec, learner_inputs=inputs)
