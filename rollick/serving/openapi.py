"""The OpenAPI document of a service, from its policy's spaces."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import rollick
from policies.controls import Control
from policies.parts import Part, Path
from policies.spec import MASK_KEY, EnvSpec, Spec
from policies.table import Column
from rollick.serving.deciding import MOST_ROWS
from rollick.serving.messages import Act, Reward
from rollick.serving.options import Options

Schema = dict[str, Any]

FLAG: Schema = {"enum": [0, 1, False, True]}
ANSWER: dict[str, Schema] = {
    "id": {"type": "string", "description": "For /reward."},
    "propensity": {"type": ["number", "null"], "description": "The action's probability."},
    "version": {"type": "string", "description": "Of the policy."},
    "explored": {"type": "boolean", "description": "The action was drawn at random."},
    "fallback": {"type": "boolean", "description": "The input was unlike training's."},
    "reason": {"type": ["string", "null"], "description": "In which way."},
    "step": {"type": ["integer", "null"], "description": "The earlier decisions in memory."},
}


def document(env_spec: EnvSpec, options: Options, has_token: bool, prefix: str = "") -> Schema:
    specs = env_spec.groups
    takes_new = options.fallback is not None or options.data is not None
    act = Act.model_json_schema()
    seen = {group: _observation(spec, takes_new) for group, spec in specs.items()}
    act["properties"]["observation"] = _by_agent(env_spec, seen)
    masks = _by_agent(env_spec, {group: _mask(spec) for group, spec in specs.items()})
    act["properties"]["mask"] = {"anyOf": [masks, {"type": "null"}]}
    answer = {"action": _by_agent(env_spec, {g: _action(spec) for g, spec in specs.items()})}
    answer |= {key: _by_agent(env_spec, dict.fromkeys(specs, one)) for key, one in ANSWER.items()}
    text: Schema = {"type": "string"}
    schemas = {
        "Act": act,
        "Answer": _object(answer),
        "Reward": Reward.model_json_schema(),
        "Rewarded": _object({"id": text}),
        "Error": _object({"error": text, "field": {"type": ["string", "null"]}}),
    }
    remembers = f"An episode's memory is kept for {options.memory_s:g} s after its last decision."
    found: Schema = {
        "openapi": "3.1.0",
        "info": {"title": "Rollick", "version": rollick.__version__, "description": remembers},
        "servers": [{"url": prefix or "/"}],
        "paths": {
            "/act": _post("act", "Choose an action", "Act", "Answer"),
            "/reward": _post("reward", "Log a decision's reward", "Reward", "Rewarded"),
            "/health": _get("health", "Whether it can answer", security=[]),
            "/metrics": _get("metrics", "Metrics for Prometheus"),
        },
        "components": {"schemas": schemas},
    }
    if has_token:
        found["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        found["security"] = [{"token": []}]
    return found


def _post(name: str, summary: str, takes: str, gives: str) -> Schema:
    def content(schema: str) -> Schema:
        reference = {"$ref": f"#/components/schemas/{schema}"}
        return {"content": {"application/json": {"schema": reference}}}

    responses = {
        "200": {"description": "Done", **content(gives)},
        "4XX": {"description": "Refused, with the field that is at fault", **content("Error")},
    }
    operation = {"operationId": name, "summary": summary, "responses": responses}
    return {"post": operation | {"requestBody": {"required": True, **content(takes)}}}


def _get(name: str, summary: str, **more: Any) -> Schema:
    responses = {"200": {"description": summary}}
    return {"get": {"operationId": name, "summary": summary, "responses": responses, **more}}


def _by_agent(env_spec: EnvSpec, by_group: Mapping[str, Schema]) -> Schema:
    if env_spec.kind == "single":
        return next(iter(by_group.values()))
    own = {agent: by_group[g] for g, spec in env_spec.groups.items() for agent in spec.agents}
    keyed: Schema = {"type": "object", "additionalProperties": {"anyOf": [*by_group.values()]}}
    if not env_spec.pooled:
        keyed["properties"] = {str(agent): schema for agent, schema in own.items()}
    if env_spec.kind != "tuple":
        return keyed
    return {"anyOf": [_tuple([own[agent] for agent in sorted(own)]), keyed]}


def _observation(spec: Spec, takes_new: bool) -> Schema:
    if spec.table:
        row = _row(spec.table.observation, takes_new)
        row["anyOf"][0]["properties"] |= dict.fromkeys(spec.table.mask, FLAG)
        return row
    flags = {part.present for part in spec.parts}
    schema = _nested([(part.path, _part(part, part.name in flags)) for part in spec.seen])
    if spec.mask == "observation":
        schema["properties"][MASK_KEY] = _mask(spec)
    return schema


def _action(spec: Spec) -> Schema:
    if spec.table:
        return _row(spec.table.action, takes_new=False)
    return _nested([(control.path, _control(control, spec)) for control in spec.controls])


def _mask(spec: Spec) -> Schema:
    schema = _array(FLAG, (sum(spec.branches),), most=_most_choices(spec))
    forms = [schema | {"description": "For each choice, whether it is legal."}]
    forms.append({"type": "array", "items": {"type": "array", "items": FLAG}})  # by branch
    if spec.table and spec.table.mask:
        forms.append(_object(dict.fromkeys(spec.table.mask, FLAG)))
    return {"anyOf": forms}


def _most_choices(spec: Spec) -> int | None:
    """None unless they depend on the rows of a set."""
    if any(part.picked and not part.sequence for part in spec.parts):
        return sum(spec.branches) + max(MOST_ROWS - spec.items, 0)
    return None


def _row(columns: Sequence[Column], takes_new: bool) -> Schema:
    """By column name, or the values in the columns' order."""
    own: dict[str, Schema] = {column.name: {"type": "number"} for column in columns}
    for column in (column for column in columns if column.values):
        any_other = {"type": ["string", "number", "boolean"], "examples": column.values}
        own[column.name] = any_other if takes_new else {"enum": column.values}
    return {"anyOf": [_object(own), _tuple(list(own.values()))]}


def _part(part: Part, flags_rows: bool) -> Schema:
    entry: Schema = {"type": "number"}
    if part.sizes:
        entry = _whole(part.start, part.sizes)
    elif part.dtype == "uint8":
        entry |= {"minimum": 0, "maximum": 255}
    if part.sequence:
        item = _array({"type": "number"}, (part.shape[1] - 1,))
        return {"type": "array", "items": item, "maxItems": part.shape[0]}
    has_rows = part.kind == "set" or flags_rows
    return _array(entry, part.shape, max(MOST_ROWS, part.shape[0]) if has_rows else None)


def _control(control: Control, spec: Spec) -> Schema:
    if control.sizes:
        return _array(
            _whole(control.start, [_most_choices(spec) or n for n in control.sizes]), control.shape
        )
    bounds = {"minimum": min(control.low), "maximum": max(control.high)}
    finite = {key: bound for key, bound in bounds.items() if math.isfinite(bound)}
    return _array({"type": "number", **finite}, control.shape)


def _whole(starts: Sequence[int], sizes: Sequence[int]) -> Schema:
    highest = max(start + size - 1 for start, size in zip(starts, sizes, strict=True))
    return {"type": "integer", "minimum": min(starts), "maximum": highest}


def _array(entry: Schema, shape: Sequence[int], most: int | None = None) -> Schema:
    """With `most`, its first axis may have any length up to that."""
    if not shape:
        return entry
    lengths = {"minItems": 1 if most else shape[0], "maxItems": most or shape[0]}
    return {"type": "array", "items": _array(entry, shape[1:]), **lengths}


def _nested(leaves: Sequence[tuple[Path, Schema]]) -> Schema:
    if not leaves[0][0]:
        return leaves[0][1]
    children: dict[Any, list[tuple[Path, Schema]]] = {}
    for path, schema in leaves:
        children.setdefault(path[0], []).append((path[1:], schema))
    own = {key: _nested(child) for key, child in children.items()}
    if all(isinstance(key, int) for key in own):  # a Tuple may have entries that are not read
        items = [own.get(at, {}) for at in range(max(own) + 1)]
        return {"type": "array", "prefixItems": items, "minItems": len(items)}
    return _object(own)


def _object(properties: Mapping[str, Schema]) -> Schema:
    return {"type": "object", "properties": dict(properties), "required": list(properties)}


def _tuple(items: list[Schema]) -> Schema:
    return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
