"""A folder in an object store, through the library obstore. A file there is whole or absent."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from policies.errors import UsageError

SCHEMES = "s3", "gs", "az", "abfs", "abfss"
PART_BYTES = 5 * 2**20
MOST_PARTS = 10_000
PARTS_AT_ONCE = 2
# A download may take any time, as long as something arrives this often.
SILENCE_S = 30.0
# obstore counts the sending of a request as silence, so an upload gets time for this rate.
SLOWEST_BYTES_PER_S = 10_000
# How long a request that fails is tried again, and the longest pause in that time.
RETRY_FOR_S, LONGEST_PAUSE_S = 15.0, 2.0
BUSY = r"status code: (429|5\d\d)"
LONGEST_REASON = 400


class StoreError(UsageError):
    """The store could not be reached, or refused."""


class Absent(StoreError):
    """There is no such file."""


class Busy(StoreError):
    """The store answered that it cannot serve the request now."""


class Conflict(StoreError):
    """A conditional write found another version of the file."""


@dataclass(frozen=True)
class Url:
    """The key is plain text: `%`, `?` and `#` in it mean themselves."""

    bucket: str
    key: PurePosixPath

    def __str__(self) -> str:
        return "/".join([self.bucket, *self.key.parts])

    @property
    def parent(self) -> "Url":
        return replace(self, key=self.key.parent)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    def with_suffix(self, suffix: str) -> "Url":
        return replace(self, key=self.key.with_suffix(suffix))


def parse_url(place: str | os.PathLike[str]) -> Url | None:
    """None for a path on this machine. One slash is enough, as `Path` leaves only one."""
    text = os.fspath(place)
    found = re.fullmatch(r"([a-z][a-z0-9]+):(/+)([^/]*)/*(.*)", text, re.IGNORECASE | re.DOTALL)
    if not found or (found[2] == "/" and found[1].lower() not in SCHEMES):
        return None
    if found[1].lower() not in SCHEMES or not found[3] or ".." in found[4].split("/"):
        raise UsageError(
            f"{text} is no URL of an object store. Give a path, or SCHEME://BUCKET/NAME with one "
            f"of these schemes: {', '.join(SCHEMES)}."
        )
    return Url(f"{found[1].lower()}://{found[3]}", PurePosixPath(found[4]))


class StoredFolder:
    """Names are relative to `url`. A version is what the store gives to tell contents apart."""

    def __init__(self, url: Url) -> None:
        try:
            import obstore
            from botocore.exceptions import BotoCoreError
        except ImportError as error:
            raise UsageError(
                f"{url} needs {error.name}: install Rollick with its `storage` extra."
            ) from None
        self.url, self._errors = url, obstore.exceptions
        self._failures = OSError, BotoCoreError, self._errors.BaseError
        self._clients: dict[float, Any] = {}
        with self._asking():
            self._options = _s3_options(url) if url.bucket.startswith("s3:") else {}
            self._store = self._client(sending=0)

    def _client(self, sending: int) -> Any:
        """One that waits long enough for a request of so many bytes."""
        import obstore.store

        silence_s = SILENCE_S
        while silence_s * SLOWEST_BYTES_PER_S < sending:
            silence_s *= 4
        if silence_s not in self._clients:
            waits = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=silence_s)}
            options: dict[str, Any] = self._options | {
                "client_options": self._options.get("client_options", {}) | waits,
                "retry_config": {
                    "max_retries": 10_000,
                    "retry_timeout": timedelta(seconds=RETRY_FOR_S),
                    "backoff": {"max_backoff": timedelta(seconds=LONGEST_PAUSE_S)},
                },
            }
            self._clients[silence_s] = obstore.store.from_url(self.url.bucket, **options)
        return self._clients[silence_s]

    def names(self, folder: str = "", recursive: bool = False) -> list[str]:
        prefix = self._key(folder) or None
        with self._asking():
            if recursive:
                found = self._store.list(prefix).collect()
            else:
                found = self._store.list_with_delimiter(prefix)["objects"]
        names = (PurePosixPath(one["path"]).relative_to(self.url.key) for one in found)
        return [str(name) for name in names if name != PurePosixPath(folder)]

    def read(self, name: str) -> tuple[bytes, Any, datetime]:
        """A small file's content, its version, and when it was written by the store's clock."""
        with self._asking():
            answer = self._store.get(self._key(name))
            meta = answer.meta
            return bytes(answer.bytes()), _version(meta), meta["last_modified"]

    def write(self, name: str, content: bytes, condition: Any = "overwrite") -> Any:
        """Returns the new version. `condition` may be "create", or the version to replace."""
        with self._asking():
            client = self._client(len(content))
            answer = client.put(self._key(name), content, mode=condition, use_multipart=False)
        return _version(answer)

    def download(self, name: str, target: Path) -> None:
        with self._asking():
            answer = self._store.get(self._key(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            with (partial := target.with_name(f"{target.name}.partial")).open("wb") as file:
                file.writelines(answer.stream(PART_BYTES))
            partial.replace(target)

    def upload(self, name: str, file: BinaryIO, start: int = 0, end: int | None = None) -> None:
        """The file's bytes from `start` to `end`, by default all."""
        end = os.fstat(file.fileno()).st_size if end is None else end
        part = max(PART_BYTES, (end - start) // MOST_PARTS + 1)
        file.seek(start)
        if end - start <= part:
            self.write(name, file.read(end - start))
            return
        parts = (file.read(min(part, end - at)) for at in range(start, end, part))
        with self._asking():
            client = self._client(PARTS_AT_ONCE * part)
            client.put(self._key(name), parts, chunk_size=part, max_concurrency=PARTS_AT_ONCE)

    def delete(self, name: str) -> None:
        with suppress(Absent), self._asking():
            self._store.delete(self._key(name))

    def _key(self, name: str) -> str:
        return "/".join((self.url.key / name).parts)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            kind = StoreError
            if isinstance(error, FileNotFoundError | self._errors.NotFoundError):
                kind = Absent
            elif isinstance(
                error, self._errors.PreconditionError | self._errors.AlreadyExistsError
            ):
                kind = Conflict
            elif re.search(BUSY, str(error)):
                kind = Busy
            reason = " ".join(str(error).partition("Debug source:")[0].split())
            raise kind(f"Cannot use {self.url}: {reason[-LONGEST_REASON:]}") from None


def _version(answer: Mapping[str, Any]) -> dict[str, str]:
    return {key: answer[key] for key in ("e_tag", "version") if answer[key] is not None}


def _s3_options(url: Url) -> dict[str, Any]:
    """Credentials, endpoint and region are found as the AWS command line finds them."""
    import boto3
    from botocore.config import Config
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    if session.get_credentials() is None:
        raise UsageError(
            f"There are no AWS credentials for {url}. Run `aws configure`, set AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, or give this machine a role."
        )
    patience = Config(connect_timeout=5, read_timeout=15, retries={"total_max_attempts": 1})
    client = session.client("s3", config=patience)
    answer = _head_bucket(client, url)
    if answer["HTTPStatusCode"] == 404:
        raise UsageError(f"There is no bucket {url.bucket}. Check its name, or create it first.")
    region = answer["HTTPHeaders"].get("x-amz-bucket-region")
    region = region or client.meta.region_name
    endpoint = session.client("s3", region_name=region).meta.endpoint_url
    # botocore renews credentials at least ten minutes before they end, if it is asked.
    credentials = Boto3CredentialProvider(session, ttl=timedelta(minutes=8))
    credentials.config = {"region": region, "endpoint": endpoint}
    options = {"allow_http": endpoint.startswith("http:")}
    return {"credential_provider": credentials, "client_options": options}


def _head_bucket(client: Any, url: Url) -> dict[str, Any]:
    """The answer's status and headers. botocore counts its retries, and cannot time them."""
    from botocore.exceptions import ClientError, ConnectionError, HTTPClientError

    deadline = time.monotonic() + RETRY_FOR_S
    while True:
        try:
            return client.head_bucket(Bucket=url.bucket.removeprefix("s3://"))["ResponseMetadata"]
        except ClientError as error:
            answer = error.response["ResponseMetadata"]
            if not re.search(BUSY, status := f"status code: {answer['HTTPStatusCode']}"):
                return answer  # a refusal also names the region, and a folder may be allowed
            if time.monotonic() > deadline:
                raise Busy(f"Cannot use {url}: the store answers with {status}") from None
        except (ConnectionError, HTTPClientError):
            if time.monotonic() > deadline:
                raise
        time.sleep(min(LONGEST_PAUSE_S, RETRY_FOR_S) / 2)
