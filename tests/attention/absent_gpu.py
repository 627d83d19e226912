"""Lets Triton compile for a GPU that is not there. It changes Triton for good, so run it in its own process.

    python -m tests.attention.absent_gpu inspect sm_90 bfloat16 bfloat16 128 256 latent
    python -m tests.attention.absent_gpu variants sm_90 bfloat16 bfloat16 128

Each prints JSON, for each kind of head. `inspect` describes the machine code of every kernel that a pool's warm-up
compiles; `variants` counts the kernels that warm-up compiles, and those that 1,000 random calls need afterwards.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from prefixkv.attention import paged_attention, warmup, write_kv
from prefixkv.attention._triton import launch, settings
from prefixkv.pool import KV, KVPool, Latent


def pretend(name, on_launch=lambda source, metadata, grid, arguments: None):
    """Make the real launchers compile for `name`, from CPU tensors. Only the driver's own launch is left out."""
    target = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)

    def launcher(source, metadata):
        return lambda x, y, z, *rest: on_launch(source, metadata, (x, y, z), rest[-len(source.signature) :])

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"multiprocessor_count": 132, "max_shared_mem": 2**20},
            load_binary=lambda *binary: (0, 0, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    launch._current = lambda device: launch._STAY
    warmup._compare = lambda *args: None  # nothing runs, so there is nothing to compare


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
    pretend(target)
    pool.warmup()
    kernels = launch._find_kernels(pool._layers.find(0).cache, pool.dtype)
    variants = {role: variant for role, (variant, _) in kernels.attend.items()}
    report = {}
    for name, variant in (variants | {"write": kernels.write, "merge": kernels.merge}).items():
        kernel = variant._compiled
        facts = amd_facts(kernel) if target.startswith("gfx") else nvidia_facts(kernel)
        report[name] = {**facts, "shared_memory": kernel.metadata.shared, "warps": kernel.metadata.num_warps}
    for role, setting in settings.chip(pool.device).settings(pool.dtype, pool._layers.find(0).cache)._asdict().items():
        report[role] |= {"occupancy": setting.occupancy, "rows": setting.rows}
    return report


def check_assumptions(source, metadata, grid, arguments):
    """Whatever the compiler was told about an argument must hold for the value that is passed."""
    assert 0 < grid[0] < 2**31 and all(0 < n < 2**16 for n in grid[1:]), grid

    def check(path, kind, value):
        if isinstance(kind, tuple):
            assert len(kind) == len(value)
            for at, pair in enumerate(zip(kind, value)):
                check((*path, at), *pair)
        elif kind == "constexpr":
            assert tl.constexpr(source.constants[path]) == value, path
        else:
            assert kind == ("i32" if type(value) is int and abs(value) < 2**31 else mangle_type(value)), path
            for name, amount in source.attrs.get(path, ()):
                assert name == "tt.divisibility" and value.data_ptr() % amount == 0, path

    check((), tuple(source.signature.values()), arguments)


def variants(target, pool):
    used = set()
    pretend(target, lambda source, *rest: (used.add(source), check_assumptions(source, *rest)))
    pool.warmup()
    warmed, compiles = set(used), []
    used.clear()
    triton.knobs.runtime.jit_cache_hook = lambda fn, **_: compiles.append(fn.name)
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
        (_, _, kv_heads, dim), v_dim = k_cache.shape, v_cache.shape[3]
        sequences, width = (rng.choice([1, 2, 16, 17, 32, rng.randint(1, 300)]) for _ in range(2))
        tokens, heads = (
            rng.choice([sequences, sequences + rng.randint(1, 64)]),
            kv_heads * rng.choice([1, 3, 4, 16, 17]),
        )
        index = rng.choice([torch.int32, torch.int64])
        scales = {"k_scale": rng.choice([1, 1.0, 0.5]), "v_scale": rng.choice([1, 2.0]), "backend": "triton"}
        if k_cache.data_ptr() == v_cache.data_ptr():
            scales["v_scale"] = scales["k_scale"]
        k, v = rows(tokens, kv_heads, dim), rows(tokens, kv_heads, v_dim)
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
            out=maybe(rows(tokens, heads, v_dim)),
            chunk=maybe(rng.choice([1, 16, 1000])),
            visible_until=maybe(sliced(tokens, dtype=index)),
            batch_invariant=rng.random() < 0.2,
            return_lse=rng.random() < 0.5,
            **scales,
        )
    return {"warmed": len(warmed), "used": len(used), "new": len(used - warmed), "compiles": compiles}


def main(command, target, dtype, kv_dtype, *heads):
    report = {}
    for head in heads:
        spec = Latent(576, 512) if head == "latent" else KV(2, int(head))
        dtypes = {"dtype": getattr(torch, dtype), "kv_dtype": getattr(torch, kv_dtype)}
        pool = KVPool.from_layers([spec] * 2, num_blocks=64, backend="triton", **dtypes)
        report[head] = {"inspect": inspect, "variants": variants}[command](target, pool)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
