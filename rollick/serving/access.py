"""Who may call the service."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from rollick.serving.messages import Refusal
from rollick.serving.options import TOKEN

# As ASGI has them, with names in lower case. Starlette's own class is slow for one that is missing.
Headers = Mapping[bytes, bytes]


def is_loopback(host: str) -> bool:
    """No name is looked up: a web page's own name can be made to lead to 127.0.0.1."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Access:
    """With a `token`, whoever has it. Without, the programs on this machine, but no web page.

    A page can make a browser post a form to any address. It cannot post JSON to another site
    unless that agrees, which we never do, and under its own name it sends that name as `Host`.
    """

    def __init__(self, token: str | None) -> None:
        self._token = token and token.encode()
        self._last_host: bytes | None = None

    def check(self, headers: Headers) -> None:
        if self._token:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            is_right = hmac.compare_digest(given.strip(), self._token)
            if not (is_right and scheme.lower() == b"bearer"):
                message = (
                    f"Send the header `Authorization: Bearer TOKEN`, with the service's {TOKEN}."
                )
                raise Refusal("Authorization", message, 401)
        elif (given := headers.get(b"host", b"")) != self._last_host:
            host = given.decode("latin-1")
            if not is_loopback(re.sub(r":\d+$", "", host).removeprefix("[").removesuffix("]")):
                message = f"`Host` is {host!r}. Without {TOKEN}, it must be 127.0.0.1 or localhost."
                raise Refusal("Host", message, 403)
            self._last_host = given


def require_json(headers: Headers) -> None:
    kind = headers.get(b"content-type", b"").partition(b";")[0]
    if kind.strip().lower() != b"application/json":
        raise Refusal("Content-Type", "Send the header `Content-Type: application/json`.", 415)
