"""Real servers on loopback, which a test can stop, freeze and bring back."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress

import pytest
import redis

from tests.tiers.rig import PATIENCE, until

PASSWORD = "s3cret-hunter2"
COMMANDS = "exists", "mget", "set", "expire", "scan", "unlink"
"""All that a user of a single server needs."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Certificates:
    """Self-signed, for `localhost` and for `elsewhere.invalid`. The file `trusted` holds both."""

    def __init__(self, directory):
        self.directory, self.trusted = directory, directory / "trusted.crt"
        for host in ("localhost", "elsewhere.invalid"):
            command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={host}"
            command += f" -addext subjectAltName=DNS:{host} -addext keyUsage=digitalSignature,keyCertSign"
            command += f" -keyout {host}.key -out {host}.crt"
            subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
        self.trusted.write_text("".join(path.read_text() for path in directory.glob("*.crt")))

    def options(self, host):
        return {"tls-cert-file": f"{self.directory}/{host}.crt", "tls-key-file": f"{self.directory}/{host}.key"}


class Server:
    def __init__(self, directory, certificates=None, is_node=False):
        self.certificates, self.is_node = certificates, is_node
        self.program = shutil.which("redis-server") or shutil.which("valkey-server")
        if self.program is None:
            (pytest.fail if os.environ.get("PREFIXKV_REQUIRE_REDIS") else pytest.skip)("no redis-server is installed")
        self.directory, self.socket = directory, f"{directory}/socket"
        # Asking through its own socket means that a test never talks to a stranger who took the port first.
        self.client = redis.Redis(
            connection_pool=redis.ConnectionPool.from_url(
                f"unix://{self.socket}", password=PASSWORD, socket_timeout=PATIENCE
            )
        )
        for _ in range(5):
            self.port, self.bus_port = free_port(), free_port()
            if self.start():
                return
        pytest.fail("the server would not start")

    @classmethod
    def within(cls, stack, **options):
        """One that stops when the `ExitStack` closes. `tmp_path` can be too long for a socket's name."""
        server = cls(stack.enter_context(tempfile.TemporaryDirectory()), **options)
        stack.callback(server.stop)
        return server

    @property
    def url(self):
        if self.certificates:
            return f"rediss://:{PASSWORD}@localhost:{self.port}/0?ssl_ca_certs={self.certificates.trusted}"
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def start(self):
        options = {"bind": "127.0.0.1", "port": self.port, "unixsocket": self.socket, "dir": self.directory}
        options |= {"save": "", "requirepass": PASSWORD, "masterauth": PASSWORD, "repl-diskless-sync-delay": 0}
        if self.certificates:
            options |= {"port": 0, "tls-port": self.port, "tls-ca-cert-file": self.certificates.trusted}
            options |= {"tls-auth-clients": "no", "tls-cluster": "yes", "tls-replication": "yes"}
            options |= self.certificates.options("localhost")
        if self.is_node:  # The bus listens where `bind` says. No node is taken for dead just because it is slow.
            options |= {"cluster-enabled": "yes", "cluster-port": self.bus_port, "cluster-node-timeout": 600_000}
            options |= {"cluster-allow-replica-migration": "no"}
        arguments = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
        self.process = subprocess.Popen([self.program, *arguments], stdout=subprocess.DEVNULL)
        until(lambda: self.process.poll() is not None or self.answers())
        return self.process.poll() is None

    def answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def ask(self, *command):
        return self.client.execute_command(*command)

    def configure(self, options):
        self.ask("CONFIG", "SET", *(part for option in options.items() for part in option))

    def add_user(self, *commands):
        """Returns the URL for a user who may run only these."""
        self.ask("ACL", "SETUSER", "kv", "reset", "on", f">{PASSWORD}", "~prefixkv:*", *(f"+{c}" for c in commands))
        return self.url.replace("://:", "://kv:")

    def is_in_sync(self):
        return self.client.info("replication").get("master_link_status") == "up"

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
