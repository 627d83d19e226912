"""A real server on loopback, which a test can stop, freeze and bring back."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import pytest
import redis

from tests.tiers.rig import PATIENCE, until

PASSWORD = "s3cret-hunter2"


class Server:
    def __init__(self, directory):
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
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.port = probe.getsockname()[1]
            if self.start():
                return
        pytest.fail("the server would not start")

    @property
    def url(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def start(self):
        options = {"bind": "127.0.0.1", "port": self.port, "unixsocket": self.socket, "dir": self.directory}
        options |= {"save": "", "requirepass": PASSWORD}
        arguments = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
        self.process = subprocess.Popen([self.program, *arguments], stdout=subprocess.DEVNULL)
        until(lambda: self.process.poll() is not None or self.answers())
        return self.process.poll() is None

    def answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
