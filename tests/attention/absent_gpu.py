"""Lets Triton compile for a GPU that is not there. It changes Triton for good, so run it in its own process.

    python -m tests.attention.absent_gpu inspect sm_90 bfloat16 bfloat16 128
    python -m tests.attention.absent_gpu variants sm_90 bfloat16 bfloat16 128

Each prints JSON. `inspect` describes the machine code of every kernel that a pool's warm-up compiles; `variants`
counts the kernels that warm-up asks for, and those that 1,000 random calls ask for afterwards.
"""

import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from prefixkv.attention import paged_attention, warmup, write_kv
from prefixkv.attention._triton import launch
from prefixkv.pool import KVPool


def pretend(name):
    """Make the real launchers compile for `name`, from CPU tensors, and launch nothing. Returns what they compile."""
    target = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 132}),
    )
    triton.runtime.driver.set_active(driver)
    launch._current = lambda device: contextlib.nullcontext()
    warmup._compare = lambda *args: None  # nothing runs, so there is nothing to compare
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < n < 2**16 for n in grid[1:]), grid
        if (kernel := run(self, *args, grid=grid, warmup=True, **options)) is not None:
            compiled.append((self.__name__, dict(zip(self.arg_names, args)), kernel))

    triton.JITFunction.run = compile_only
    return compiled


def nvidia_facts(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", code)),
        "wide_loads": len(re.findall(r"\b(?:LDG|LDGSTS)\.\S*128", code)),
        "narrow_loads": len(re.findall(r"\bLDG\.\S*[US](?:8|16)\b", code)),
        "matrix": sorted(set(re.findall(r"\b(HMMA|HGMMA|UTCHMMA)\b", code))),
    }


def amd_facts(kernel):
    code = kernel.asm["amdgcn"]
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", code)[1]),
        "spills": int(re.search(r"\.vgpr_spill_count:\s+(\d+)", code)[1]) + len(re.findall(r"\bscratch_store", code)),
        "wide_loads": len(re.findall(r"\b(?:global|buffer)_load_dwordx4", code)),
        "narrow_loads": len(re.findall(r"\b(?:global|buffer)_load_[us]?(?:byte|short)", code)),
        "matrix": ["MFMA"] if "v_mfma" in code else [],
    }


def inspect(target, pool):
    compiled = pretend(target)
    pool.warmup()
    roles = iter(["decode", "prefill"])
    report = {}
    for name, arguments, kernel in compiled:
        if name == "attend":
            name = "shared" if arguments["PREFIX"] else next(roles)
        facts = amd_facts(kernel) if target.startswith("gfx") else nvidia_facts(kernel)
        report[name] = {**facts, "shared_memory": kernel.metadata.shared}
    return report


def variants(target, pool):
    pretend(target)
    keys = set()
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: keys.add((fn.name, str(key))) or True
    pool.warmup()
    warmed = set(keys)
    keys.clear()
    rng = random.Random(0)

    def sliced(*shape, dtype):
        """Misaligned half of the time, as a slice of a host's buffer may be."""
        skip = rng.choice([0, 1])
        return torch.empty(torch.Size(shape).numel() + skip, dtype=dtype)[skip:].view(shape)

    def rows(tokens, heads, dim):
        if rng.random() < 0.3:
            return sliced(heads, tokens, dim, dtype=pool.dtype).transpose(0, 1)
        return sliced(tokens, heads, dim + rng.choice([0, 0, 1, 8, 16]), dtype=pool.dtype)[:, :, :dim]

    def maybe(value):
        return rng.choice([None, value])

    for _ in range(1000):
        k_cache, v_cache = pool.caches(rng.randrange(2))
        _, _, kv_heads, dim = k_cache.shape
        sequences, width = (rng.choice([1, 2, 16, 17, 32, rng.randint(1, 300)]) for _ in range(2))
        tokens, heads = (
            rng.choice([sequences, sequences + rng.randint(1, 64)]),
            kv_heads * rng.choice([1, 3, 4, 16, 17]),
        )
        index = rng.choice([torch.int32, torch.int64])
        scales = {"k_scale": rng.choice([1, 1.0, 0.5]), "v_scale": rng.choice([1, 2.0]), "backend": "triton"}
        k, v = rows(tokens, kv_heads, dim), rows(tokens, kv_heads, dim)
        write_kv(k, v, k_cache, v_cache, sliced(tokens, dtype=index), **scales)
        paged_attention(
            rows(tokens, heads, dim),
            k_cache,
            v_cache,
            *(sliced(*shape, dtype=index) for shape in [(sequences, width), (sequences + 1,), (sequences,)]),
            scale=maybe(1),
            window=maybe(rng.choice([1, 16, 1000])),
            softcap=maybe(30),
            sinks=maybe(sliced(heads, dtype=pool.dtype)),
            alibi_slopes=maybe(sliced(heads, dtype=torch.float32)),
            shared_prefixes=maybe(sliced(sequences, 4, dtype=torch.int32)),
            out=maybe(rows(tokens, heads, dim)),
            return_lse=rng.random() < 0.5,
            **scales,
        )
    return {"warmed": len(warmed), "used": len(keys), "new": sorted(keys - warmed)}


def main(command, target, dtype, kv_dtype, dim, memory_bytes=2**22):
    pool = KVPool(
        num_layers=2,
        num_kv_heads=2,
        head_dim=int(dim),
        memory_bytes=int(memory_bytes),
        dtype=getattr(torch, dtype),
        kv_dtype=getattr(torch, kv_dtype),
        backend="triton",
    )
    print(json.dumps({"inspect": inspect, "variants": variants}[command](target, pool)))


if __name__ == "__main__":
    main(*sys.argv[1:])
