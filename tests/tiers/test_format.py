"""`sample_v1` was written by the first release. Every later one must read it, so never write it again."""

import shutil
import struct
from hashlib import sha256
from pathlib import Path

import xxhash

from prefixkv import Adapter, Media, Prompt, Recurrent
from tests.tiers.rig import files, fill, ids, make_pool

SAMPLE = Path(__file__).parent / "sample_v1"
PROMPT = Prompt(ids(1, 9), adapter=Adapter("sql", 1), salt="tenant", media=[Media(5, 2, b"image")])


def test_the_sample_is_hit_and_can_be_invalidated(rig, tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    host = rig(store=tmp_path, model="sample")
    assert (host.hit(PROMPT), host.faults()) == (8, {})
    host.manager.invalidate(media=b"image")
    assert host.tiers.flush() and host.hit(PROMPT) == 4


def fields(*values):
    def field(value):
        kind, data = (b"i", bytes([value])) if isinstance(value, int) else (b"s", value.encode())
        return kind + struct.pack("<Q", len(data)) + data

    return b"".join(b"n" if value is None else field(value) for value in values)


def test_a_file_is_what_the_manual_says(tmp_path):
    host = fill(tmp_path, ids(1, 5))
    root = sha256(fields("prefixkv block", "m", 4, 1, None, None, None, None)).digest()
    column = sha256(root + b"c" + struct.pack("<4i", 1, 2, 3, 4)).digest()
    pool = sha256(fields("prefixkv pool", make_pool().fingerprint, 0, 1)).digest()
    key = sha256(pool + sha256(column + b"g0").digest()).digest()
    tag = sha256(fields("prefixkv tag", "m", "model", None)).digest()[:16]
    start, payload = b"PREFIXKV" + struct.pack("<IIQ", 1, 1, 512), host.kv(ids(1, 5), 0, 0).tobytes()
    [path] = files(tmp_path)
    assert path == tmp_path / "prefixkv" / key.hex()[:2] / f"{key.hex()}.kv"
    assert path.read_bytes() == start + xxhash.xxh3_128_digest(key + start + tag + payload) + tag + payload


def test_a_checkpoint_is_named_as_the_manual_says(tmp_path):
    host = fill(tmp_path, ids(1, 21), recurrent=Recurrent(2))
    root = sha256(fields("prefixkv block", "m", 4, 1, None, "recurrent 2", None, None, None)).digest()
    column = sha256(root + b"c" + struct.pack("<4i", 1, 2, 3, 4)).digest()
    pool = sha256(fields("prefixkv pool", make_pool().fingerprint, 0, 1)).digest()
    for group, piece in zip([b"g1", b"g2"], host.state(ids(1, 21), 4)):
        key = sha256(pool + sha256(column + group).digest()).hexdigest()
        assert (tmp_path / "prefixkv" / key[:2] / f"{key}.kv").read_bytes().endswith(piece.tobytes())
