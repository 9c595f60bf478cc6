"""Gives Ray's autoscaler what it needs to start workers.

Both cluster files run this on the head before `ray start`, on the copy of the file that `ray up`
has put there. Running it again changes nothing.
"""

import json
import sys
from pathlib import Path

from ray.autoscaler._private.local.node_provider import (
    LocalNodeProvider,
    record_local_head_state_if_needed,
)


def name_the_heads_image_by_its_id(config):
    """The role that Ray gives the head may not look up a `resolve:ssm:` name to launch a worker.

    By its ID, the image also stays the same when AWS releases a newer one during a run.
    """
    import boto3

    filters = {
        "tag:ray-cluster-name": config["cluster_name"],
        "tag:ray-node-type": "head",
        "instance-state-name": "running",
    }
    instances = boto3.resource("ec2", config["provider"]["region"]).instances
    (head,) = instances.filter(Filters=[{"Name": k, "Values": [v]} for k, v in filters.items()])
    types = {name: kind["node_config"] for name, kind in config["available_node_types"].items()}
    heads_image = types.pop(config["head_node_type"])["ImageId"]
    for worker in types.values():
        if worker["ImageId"] == heads_image:
            worker["ImageId"] = head.image_id


def count_the_head_among_own_machines(config):
    """Ray's default autoscaler (v2) has two faults with a list of machines.

    It counts the head as one of `min_workers`, and so starts one machine too few. And it does not
    record the head as running, as the older one did, so after one round it takes the head for lost
    and starts nothing more.
    """
    record_local_head_state_if_needed(LocalNodeProvider(config["provider"], config["cluster_name"]))
    machines = 1 + len(config["provider"]["worker_ips"])
    config["available_node_types"][config["head_node_type"]]["min_workers"] = machines
    config["max_workers"] = machines  # or the validator refuses that minimum


if __name__ == "__main__":
    file = Path(sys.argv[1])
    config = json.loads(file.read_text())  # it is JSON, whatever its name
    prepare = {"aws": name_the_heads_image_by_its_id, "local": count_the_head_among_own_machines}
    prepare[config["provider"]["type"]](config)
    file.write_text(json.dumps(config))
