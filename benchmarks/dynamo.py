"""Starts Dynamo's standalone indexer, and asks it about prompts as a front end would."""

import http.client
import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks.isolated import require_isolation
from prefixkv.observe import router_keys

_PORT = 8090  # The namespace is ours, so it is free.
_PATIENCE = 60


class Overlap(NamedTuple):
    """How many tokens of a prompt a replica has."""

    pool: int = 0
    with_host: int = 0


class Indexer:
    def __init__(self):
        require_isolation()
        command = [sys.executable, "-m", "dynamo.indexer", "--port", str(_PORT)]
        self._process = subprocess.Popen(command, env={"DYN_LOG": "error", **os.environ})
        self._connection = http.client.HTTPConnection("127.0.0.1", _PORT, timeout=_PATIENCE)
        self._block_sizes = {}
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                return self._connection.connect()
            except ConnectionRefusedError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.close()
                    raise RuntimeError("Dynamo's indexer did not start; `make routers` installs it") from None
                time.sleep(0.05)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def register(self, model, replica, publisher, block_size):
        """Have it subscribe to `publisher`. `replica` is an int that no other has."""
        self._block_sizes[model] = block_size
        endpoints = {"endpoint": publisher.endpoint, "replay_endpoint": publisher.replay_endpoint}
        self.post("/register", instance_id=replica, model_name=model, block_size=block_size, **endpoints)

    def unregister(self, model, replica):
        self.post("/unregister", instance_id=replica, model_name=model)

    def overlaps(self, model, prompt, clear_salts=False):
        """Return the `Overlap` of each replica that has any."""
        from dynamo.llm import compute_block_hash_for_seq

        size, keys = self._block_sizes[model], router_keys(prompt, "dynamo", clear_salts=clear_salts)
        media = [{"mm_objects": []} for _ in range(0, len(prompt), size)]
        for span, key in zip(prompt.media, keys.media):
            for block in media[span.start // size : (span.start + span.length - 1) // size + 1]:
                block["mm_objects"].append({"mm_hash": int(key[:16], 16), "offsets": []})
        hashes = compute_block_hash_for_seq(
            prompt.tokens.tolist(),
            size,
            media if prompt.media else None,
            lora_name=keys.adapter,
            cache_namespace=keys.salt,
        )
        signed = [each - (each >> 63 << 64) for each in hashes]
        found = self.post("/query_by_hash", model_name=model, block_hashes=signed)["instances"]
        return {int(replica): Overlap(tiers["gpu"], tiers["cpu"]) for replica, tiers in found.items()}

    def post(self, path, **body):
        self._connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        text = response.read()
        if response.status >= 300:
            raise RuntimeError(f"Dynamo's indexer answered {path} with {response.status}: {text.decode()}")
        return json.loads(text)
