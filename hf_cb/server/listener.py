"""The server's socket, and the check of who may use it."""

from __future__ import annotations

import hmac
import os
import re
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, Literal

from ..core.checks import require
from ..openai.errors import RequestError

KEY_VARIABLE = "HF_CB_API_KEY"
NO_KEY = "EMPTY"  # OpenAI's clients must be given some key
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)
OPEN_FILES = 32_768  # that the process should be allowed; often it starts with 1,024


class _Socket(socket.socket):
    """A socket whose connections leave a quarter of the process's files to its owner, as for a checkpoint."""

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        # A new file gets the lowest free number, so that counts the open ones.
        if connection.fileno() >= os.sysconf("SC_OPEN_MAX") * 3 // 4:
            connection.close()
            raise ConnectionAbortedError
        return connection, address


def _allow_many_files() -> None:
    with suppress(ImportError, ValueError):  # on Windows, or past what the system allows
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


class Listener:
    """A socket that listens, with its `url` and its `api_key`. A `with` block that fails closes it."""

    def __init__(self, host: str, port: int, api_key: str | Literal[False] | None) -> None:
        for package in ("starlette", "uvicorn"):
            require(package, "serve", "the server")
        if type(port) is not int or not 0 <= port < 1 << 16:
            raise ValueError(f"the port must be from 0 to 65535, not {port!r}")
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._is_local, self._needs_key = ip_address(address[0]).is_loopback, api_key is not False
        if not (self._needs_key or self._is_local):
            raise ValueError(f"a server without a key must listen on loopback, and {host} is not")
        given = os.environ.get(KEY_VARIABLE) or None if api_key is None else api_key
        if self._needs_key and given is not None and not re.fullmatch("[!-~]+", str(given)):
            raise ValueError("an API key must be printable ASCII, with no blanks, and not empty")
        self.has_new_key = given is None
        self.api_key = secrets.token_urlsafe(24) if given is None else str(given or NO_KEY)

        _allow_many_files()
        plain = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        self.socket = _Socket(fileno=plain.detach())
        # Its connections inherit this. Without it, a chunk may wait 40 ms for the last one's receipt.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ip, port = self.socket.getsockname()[:2]
        self.url = f"http://{f'[{ip}]' if family == socket.AF_INET6 else ip}:{port}/v1"

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self.socket.close()

    def check(self, headers: Mapping[str, str], is_public: bool) -> None:
        """Raise unless a request may be served. A web page can reach loopback too, by a name of its own."""
        host = headers.get("host", "")
        if self._is_local and not _LOOPBACK_HOST.fullmatch(host):
            raise RequestError(
                "the `Host` must be localhost or a loopback address", code="forbidden"
            )
        if headers.get("origin") not in (None, f"http://{host}"):
            raise RequestError("requests from another `Origin` are refused", code="forbidden")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode(), self.api_key.encode())
        if self._needs_key and not is_public and not (is_right and scheme.lower() == "bearer"):
            message = "send the server's key, as `Authorization: Bearer KEY`"
            raise RequestError(message, code="invalid_api_key")
