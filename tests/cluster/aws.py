"""A stand-in for AWS: moto's server, with a test host behind each of its instances."""

import logging
import os
from contextlib import contextmanager
from unittest import mock

import boto3
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models.instances import InstanceBackend
from moto.server import ThreadedMotoServer

from tests import warm
from tests.cluster.hosts import BRIDGE_ADDRESS, INSTALLED, NETWORK

PORT = 5000
STORAGE_EXTRA = "boto3", "botocore", "obstore"
VARIABLES = {
    "AWS_ENDPOINT_URL": f"http://{BRIDGE_ADDRESS}:{PORT}",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
}
run_instances = InstanceBackend.run_instances
terminate_instances = InstanceBackend.terminate_instances


class Cloud:
    """`host_of` maps the ID of every instance that was ever launched to its host."""

    def __init__(self, hosts, region):
        self._hosts, self.host_of = hosts, {}
        self.ec2 = boto3.Session().resource("ec2", region)
        self.iam = boto3.Session().resource("iam", region)
        self.s3 = boto3.Session().resource("s3", region)
        # The only subnet is the hosts' own.
        for subnet in self.ec2.subnets.all():
            subnet.delete()
        self.ec2.create_vpc(CidrBlock=str(NETWORK)).create_subnet(CidrBlock=str(NETWORK))
        self.newest_image = self.ec2.register_image(Name="newest").id

    def running(self, kind):
        """The instances of one kind, `head` or `worker`."""
        filters = {"tag:ray-node-type": kind, "instance-state-name": "running"}
        filters = [{"Name": key, "Values": [value]} for key, value in filters.items()]
        return list(self.ec2.instances.filter(Filters=filters))

    def launch(self, backend, image_id, *args, **options):
        """moto knows neither `resolve:ssm:` nor that the head's role may not use it."""
        is_head = options["tags"]["instance"]["ray-node-type"] == "head"
        if image_id.startswith("resolve:ssm:"):
            if not is_head:
                raise EC2ClientError("SsmAccessDenied", "The head may not read SSM parameters.")
            image_id = self.newest_image
        reservation = run_instances(backend, image_id, *args, **options)
        for instance in reservation.instances:
            instance.nics[0].public_ip = None  # moto makes one up, and Ray must not use it
            key = backend.describe_key_pairs([instance.key_name])[0].material_public.decode()
            variables = VARIABLES | ({} if is_head else warm.variables(INSTALLED))
            host = self._hosts.boot(instance.private_ip, key, **variables)
            self.host_of[instance.id] = host
            if not is_head:  # which installs everything from wheels
                host.prepare(without=STORAGE_EXTRA)
        return reservation

    def terminate(self, backend, instance_ids):
        for instance_id in instance_ids:
            self.host_of[instance_id].switch_off()
        return terminate_instances(backend, instance_ids)


@contextmanager
def serving(hosts, region):
    """Meanwhile, this process and its children know no other AWS and no other keys."""
    others = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    policies = {"MOTO_IAM_LOAD_MANAGED_POLICIES": "true"}
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # or it logs each request
    server = ThreadedMotoServer(BRIDGE_ADDRESS, PORT, verbose=False)
    with mock.patch.dict(os.environ, others | VARIABLES | policies, clear=True):
        server.start()
        try:
            cloud = Cloud(hosts, region)
            with mock.patch.multiple(
                InstanceBackend,
                run_instances=lambda *args, **options: cloud.launch(*args, **options),
                terminate_instances=lambda *args: cloud.terminate(*args),
            ):
                yield cloud
        finally:
            server.stop()
