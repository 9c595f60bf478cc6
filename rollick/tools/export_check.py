"""Runs an exported policy in onnxruntime, and compares its actions with those of `Agent.act`."""

import math
from typing import Any

import numpy as np

from policies.errors import RunError
from policies.parts import Part
from policies.spec import MASK_KEY, Spec
from rollick.agent import Agent
from rollick.tools import export_unity
from rollick.tools.export_graph import tensor_name

# Neither is the size that the graph was traced with.
BATCH_SIZES = 1, 8
STEPS = 3
# As a share of an action's half range, or of the largest logit. Rounding stays far below it.
TOLERANCE = 1e-3

Arrays = dict[str, np.ndarray]


class Session:
    """An ONNX file in onnxruntime. `state_size` is 0 for a policy without memory."""

    def __init__(self, content: bytes, spec: Spec) -> None:
        import onnxruntime  # type: ignore[import-untyped]

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised as well
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no other common class
            raise RunError(f"onnxruntime cannot open the file: {error}") from None
        self.spec, self._inputs = spec, {one.name: one for one in self._session.get_inputs()}
        state = self._inputs.get("state") or self._inputs.get(export_unity.MEMORY_IN)
        self.state_size = state.shape[-1] if state else 0

    def run(self, feed: Arrays) -> Arrays:
        given = {
            name: feed[name].astype(np.float64) if one.type == "tensor(double)" else feed[name]
            for name, one in self._inputs.items()
        }
        names = [one.name for one in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, given), strict=True))


class UnitySession(Session):
    """A file for Unity behind the names of a plain one. It gives the deterministic actions."""

    def run(self, feed: Arrays) -> Arrays:
        spec, rows = self.spec, len(feed["agent"])
        given = {export_unity.MASKS: feed.get(MASK_KEY, np.ones((rows, sum(spec.branches))))}
        for name, part in export_unity.sensors_of(spec).items():
            values = feed.get(tensor_name("observation", part), np.zeros((rows, *part.shape)))
            values = part.arrange(values).reshape(rows, *export_unity.sensor_shape(part))
            given[name] = values / 255 if values.dtype == np.uint8 else values
        if self.state_size:
            given[export_unity.MEMORY_IN] = feed["state"][:, None]
        found = super().run({name: array.astype(np.float32) for name, array in given.items()})
        outputs = {"next_state": found[export_unity.MEMORY_OUT][:, 0]} if self.state_size else {}
        for control in spec.controls:
            name = f"deterministic_{'discrete' if control.sizes else 'continuous'}_actions"
            own, found[name] = np.split(found[name], [math.prod(control.shape)], axis=1)
            own = own + control.start if control.sizes else own
            outputs[tensor_name("action", control)] = own.reshape(len(own), *control.shape)
        return outputs


def refuse_difference(session: Session, agent: Agent, greedy: bool = True) -> None:
    """Tries the file on random observations.

    Unless it is `greedy`, its actions need only lie in their space.
    """
    rng = np.random.default_rng(0)
    for rows in BATCH_SIZES:
        _play(session, agent, rows, rng, greedy)


def _play(
    session: Session, agent: Agent, rows: int, rng: np.random.Generator, greedy: bool
) -> None:
    spec = session.spec
    feed: Arrays = {"agent": rng.integers(len(spec.agents), size=rows)}
    feed["state"] = np.zeros((rows, session.state_size), np.float32)
    states: dict[int, Any] = dict.fromkeys(range(rows))
    for _ in range(STEPS):
        feed |= _random_inputs(spec, rows, rng)
        try:
            outputs = session.run(feed)
        except Exception as error:
            raise RunError(f"The file fails on a batch of {rows}: {error}") from None
        if any(len(output) != rows for output in outputs.values()):
            raise RunError(f"The file does not give {rows} actions for a batch of {rows}.")
        if "next_state" in outputs:
            feed["state"] = outputs.pop("next_state")
        for row, state in list(states.items()):
            name = spec.agents[feed["agent"][row]]
            obs = _nested({part.path: _given(part, feed, row) for part in spec.seen})
            mask = feed[MASK_KEY][row] if spec.mask else None
            if name is not None:
                obs, mask = {name: obs}, {name: mask}
            action, states[row] = agent.act(obs, state, mask, greedy=True)
            given = _nested({c.path: outputs[tensor_name("action", c)][row] for c in spec.controls})
            try:
                both = spec.encode_actions([action if name is None else action[name], given])
            except ValueError as error:
                raise RunError(f"In the file's output, {error}.") from None
            if not greedy:
                continue
            continuous, discrete = both
            same = np.allclose(
                continuous[0], continuous[1], rtol=TOLERANCE, atol=TOLERANCE + _rounding(spec)
            )
            if same and (discrete[0] != discrete[1]).any():
                logits = agent.logits(obs, state, mask)
                same = _tied(
                    logits if name is None else logits[name], discrete + spec.branch_starts
                )
                del states[row]  # the memory sees the action, so the two now part for good reason
            if not same:
                raise RunError(f"On a batch of {rows}, the file and `act` choose other actions.")


def _given(part: Part, feed: dict[str, np.ndarray], row: int) -> np.ndarray:
    """As the environment would give it."""
    value: np.ndarray = feed[tensor_name("observation", part)][row]
    return value[value[:, -1] != 0, :-1] if part.sequence else value


def _rounding(spec: Spec) -> np.ndarray:
    """`[C]`, in half ranges. float32 resolves a narrow range far from zero only coarsely."""
    centre, half, _, _ = spec.scaling
    rounding: np.ndarray = 4 * np.finfo(np.float32).eps * np.abs(centre) / half
    return rounding


def _tied(logits: np.ndarray, choices: np.ndarray) -> bool:
    """Whether the two rows of `choices`, which index `logits`, are as good as each other."""
    largest = np.abs(logits[np.isfinite(logits)]).max()
    return bool((np.abs(logits[choices[0]] - logits[choices[1]]) <= TOLERANCE * largest).all())


def _random_inputs(spec: Spec, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    inputs: dict[str, np.ndarray] = {}
    for part in spec.seen:
        values: np.ndarray
        if part.sizes:
            values = rng.integers(part.sizes, size=(rows, len(part.sizes))) + part.start
        elif part.dtype == "uint8":
            values = rng.integers(256, size=(rows, *part.shape), dtype=np.uint8)
        else:
            values = rng.standard_normal((rows, *part.shape), np.float32)
        if part.kind == "set":  # the first rows are there, as in a padded sequence
            values[..., -1] = 1 if part.sequence else values[..., -1]
            values[np.arange(part.shape[0]) > rng.integers(part.shape[0], size=(rows, 1))] = 0
        inputs[tensor_name("observation", part)] = values.reshape(rows, *part.shape)
    if spec.mask:
        mask = inputs[MASK_KEY] = rng.random((rows, sum(spec.branches))) < 0.7
        surely_legal = rng.integers(spec.branches, size=(rows, len(spec.branches)))
        np.put_along_axis(mask, surely_legal + spec.branch_starts, True, axis=1)
    return inputs


def _nested(leaves: dict[tuple[Any, ...], np.ndarray]) -> Any:
    """The value that has each leaf at its path. A dict with numbers for keys serves as a tuple."""
    if () in leaves:
        return leaves[()]
    return {
        key: _nested({path[1:]: leaf for path, leaf in leaves.items() if path[0] == key})
        for key in {path[0] for path in leaves}
    }
