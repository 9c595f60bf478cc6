"""What a new run plays before it learns: a trial of its actions' range, and its script."""

import dataclasses

from rollick.store.checkpoints import Checkpoint
from rollick.training import action_range, script_start
from rollick.training.learner_inputs import ScriptStart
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
    elif plan.algorithm.is_offline:
        wide, env_spec = env_spec, action_range.of_demos(settings, inputs, env_spec)
        action_range.rescale(inputs, wide, env_spec)
    elif script and inputs.script and inputs.script.noise == script_start.NOISES[-1]:
        # It bears hardly any noise. The margin leaves room to improve on it.
        wide, env_spec = env_spec, action_range.of_demos(settings, inputs, env_spec, margin=1.0)
        if env_spec is not wide:
            action_range.rescale(inputs, wide, env_spec)
            inputs = script_start.recorded(script, settings, env_spec, plan.source, inputs)
    return dataclasses.replace(plan, env_spec=env_spec, learner_inputs=inputs)


def with_script_again(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """A run that was stopped while it cloned a script records it anew, and goes on cloning."""
    start = ScriptStart(*checkpoint.counters.get("script") or (0, 0))
    is_cloning = checkpoint.learner["steps"] < start.until
    if not (is_cloning and (script := script_start.find(plan.settings, plan.algorithm))):
        return plan
    inputs = script_start.recorded(
        script, plan.settings, plan.env_spec, plan.source, plan.learner_inputs
    )
    return dataclasses.replace(
        plan, learner_inputs=dataclasses.replace(inputs, spent=0, script=start)
    )
