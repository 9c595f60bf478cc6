"""An S3 server on loopback, which goes wrong on request."""

import logging
import threading
import uuid
from collections import Counter
from contextlib import contextmanager

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from rollick.store import pieces


class Server:
    """`before(method, path)` and `after(method, path)` see each request. If one returns true, the
    client gets an error, which for `after` is in place of the answer to a request that worked.
    `before` may return the error's status. `received` counts bytes, by a file's name up to its dot.
    """

    def __init__(self):
        self.before = self.after = lambda method, path: False
        self.received, self.conditional = Counter(), True
        self._moto, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        self.bucket, self.port = f"runs-{uuid.uuid4().hex[:8]}", 0
        self.start()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __call__(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if not self.conditional:
            environ = {k: x for k, x in environ.items() if not k.startswith("HTTP_IF_")}
        if not (status := self.before(*request)):
            with self._one_at_a_time:  # moto's conditional writes are not atomic
                answer = Response.from_app(self._moto, environ, buffered=True)
                stem = request[1].rpartition("/")[2].partition(".")[0]
                self.received[stem] += int(environ.get("CONTENT_LENGTH") or 0)
            if not self.after(*request):
                return answer(environ, start_response)
        return Response(status=429 if status == 429 else 503)(environ, start_response)

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self, threaded=True)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def url(self, key):
        return f"s3://{self.bucket}/{key}"

    def names(self, prefix=""):
        found = self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get("Contents", [])
        return [one["Key"].removeprefix(prefix) for one in found]

    def read(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def read_metrics(self, run):
        there = self.names(f"{run}/")
        return pieces.read(lambda n: n in there and self.read(f"{run}/{n}"), "metrics.jsonl")

    def write(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def download(self, prefix, folder):
        for key in self.names(f"{prefix}/"):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.read(f"{prefix}/{key}"))
        pieces.join(folder / "metrics.jsonl")
        return folder


@contextmanager
def serving(monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    server.client = boto3.Session().client("s3")
    server.client.create_bucket(Bucket=server.bucket)
    try:
        yield server
    finally:
        server.stop()
