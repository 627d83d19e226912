"""What a server's URL means: where to connect, and how."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from prefixkv.errors import InvalidValueError

Address = tuple[str, int]


class ServerURL:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            options = _read_options(url, timeout)
        except (ValueError, TypeError, redis.RedisError):
            options = None  # The error may quote the URL, so it must not become the context of ours.
        if options is None:
            raise InvalidValueError(
                "the store's URL cannot be used: write redis://[[user]:password@]host[:port][/db] or unix:///path, "
                "with the password percent-encoded and only options that the redis client knows"
            )
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.secrets = [str(value) for name, value in options.items() if "password" in name and value]
        self.timeout = timeout
        self.address: Address | None = (options["host"], int(options.get("port", 6379))) if "host" in options else None
        """`None` for a Unix socket."""
        self._options = options

    def new_pool(self, address: Address | None, **more: Any) -> Any:
        """Connections to one node, with the URL's credentials and TLS options. It does not connect."""
        if address is not None:
            host, port = address
            if (host, self._options["host"]) == ("127.0.0.1", "localhost"):
                host = "localhost"  # `RedisCluster` resolves this one name, which the certificate has.
            more.update(host=host, port=port)
        return redis.ConnectionPool(**self._options | more)


def _read_options(url: str, timeout: float) -> dict[str, Any]:
    parts = urlsplit(url)
    # A password with a bare "/", "?" or "#" would be cut there, and its start taken for the host.
    if "@" in parts.fragment + parts.query + ("" if parts.scheme == "unix" else parts.path):
        raise ValueError
    if not (parts.path if parts.scheme == "unix" else parts.hostname):
        raise ValueError
    options: dict[str, Any] = {"socket_read_size": 2**20} | redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
    options.update(protocol=2, decode_responses=False, socket_timeout=timeout, socket_connect_timeout=timeout)
    options.pop("max_connections", None)  # A deletion takes two.
    options["retry"] = Retry(NoBackoff(), 0)  # A retry would outlast the time-out, and hide a restart from a scan.
    if parts.scheme == "rediss":  # redis-py 5 checks no host name unless it is told to.
        verifies = options.get("ssl_cert_reqs") != "none"
        options["ssl_check_hostname"] = verifies and options.get("ssl_check_hostname", True)
    redis.ConnectionPool(**options).make_connection()  # Rejects unknown options now. It does not connect.
    return options
