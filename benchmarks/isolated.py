"""Runs a command in a new network namespace that has only loopback. It needs Linux, and not root.

python -m benchmarks.isolated python -m benchmarks.routing conversation_trace.jsonl
"""

import fcntl
import os
import shutil
import socket
import struct
import sys

_INSIDE = "--inside"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def require_isolation():
    others = [name for _, name in socket.if_nameindex() if name != "lo"]
    if others:
        raise RuntimeError(
            f"Dynamo's indexer listens on every interface, and this process has {', '.join(others)}: "
            "run it under `python -m benchmarks.isolated`, as `make routers` does"
        )


def main(command):
    if not command:
        sys.exit(__doc__)
    if command[0] != _INSIDE:
        if shutil.which("unshare") is None:
            sys.exit("a network namespace needs Linux and `unshare`: install util-linux")
        inner = [sys.executable, "-m", "benchmarks.isolated", _INSIDE, *command]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inner])
    require_isolation()
    with socket.socket() as sock:  # Loopback starts down, and `ip` may not be installed.
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(command[1], command[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
