"""`examples/rayjob.yaml`, against KubeRay's fields, Kubernetes' schema and Ray's autoscaler."""

import re

import kubernetes_validate
import pytest
import yaml
from jsonschema import ValidationError, validate
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

from tests.helpers import ROOT

TEXT = (ROOT / "examples/rayjob.yaml").read_text()
KUBERNETES = "1.37"


def fields(*required, **properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"required": list(required), "properties": properties}


# No package ships KubeRay's CRD, so this states the part of its API `ray.io/v1` that the example
# uses. It is model-written from KubeRay's API reference and type definitions (Apache-2.0,
# github.com/ray-project/kuberay). Look a field up there before you add it here.
STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
GROUP = {
    "rayStartParams": {"type": "object", "additionalProperties": STRING},
    "template": {"type": "object"},
}
WORKERS = fields(
    "groupName",
    "template",
    groupName=STRING,
    replicas=INTEGER,
    minReplicas=INTEGER,
    maxReplicas=INTEGER,
    **GROUP,
)
CLUSTER = fields(
    "headGroupSpec",
    rayVersion=STRING,
    authOptions=fields(mode={"enum": ["disabled", "token"]}),
    enableInTreeAutoscaling=BOOLEAN,
    autoscalerOptions=fields(version={"enum": ["v1", "v2"]}, idleTimeoutSeconds=INTEGER),
    headGroupSpec=fields("template", **GROUP),
    workerGroupSpecs={"type": "array", "items": WORKERS},
)
RAYJOB = fields(
    apiVersion={"const": "ray.io/v1"},
    kind={"const": "RayJob"},
    metadata={"type": "object"},
    spec=fields(
        entrypoint=STRING,
        backoffLimit=INTEGER,
        shutdownAfterJobFinishes=BOOLEAN,
        rayClusterSpec=CLUSTER,
    ),
)


def check(text):
    """The metadata and the pod templates are Kubernetes' own types."""
    job = yaml.safe_load(text)
    validate(job, RAYJOB)
    cluster = job["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": job["metadata"]}
        kubernetes_validate.validate(pod | {"template": group["template"]}, KUBERNETES, strict=True)


def test_every_field_is_known_and_of_its_type():
    check(TEXT)


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("backoffLimit", "backOffLimit"),
        ("maxReplicas", "maxWorkers"),
        ('num-cpus: "0"', "num-cpus: 0"),
        ("mode: token", "mode: password"),
        ("secretRef", "secret"),
        ("image: *image", "images: *image"),
    ],
)
def test_a_mistake_is_refused(right, wrong):
    with pytest.raises(ValidationError):
        check(TEXT.replace(right, wrong))


def test_the_autoscaler_sees_a_gpu_head_and_room_for_the_jobs_workers_from_zero_up():
    job = yaml.safe_load(TEXT)["spec"]
    cluster = job["rayClusterSpec"]
    resource = {"metadata": {"name": "rollick", "namespace": "default"}, "spec": cluster}
    config = _derive_autoscaling_config_from_ray_cr(resource)
    types = config["available_node_types"]
    head = types.pop(config["head_node_type"])["resources"]
    assert cluster["enableInTreeAutoscaling"] and (head["CPU"], head["GPU"]) == (0, 1)
    (workers,) = types.values()
    assert workers["min_workers"] == 0
    assert (
        f"max_workers={workers['max_workers'] * workers['resources']['CPU']} " in job["entrypoint"]
    )
    (pinned,) = re.findall(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert cluster["rayVersion"] == pinned
