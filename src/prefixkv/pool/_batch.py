"""A step that is ready to run, one layer at a time."""

from __future__ import annotations

from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from prefixkv._checks import check_number, check_type
from prefixkv.attention.backend import Attender, Queries, Scoring, Writer, attender, load
from prefixkv.attention.mask import Mask
from prefixkv.attention.tensors import INDEX_DTYPES, check_heads, check_per_head, check_tensor
from prefixkv.errors import InvalidTypeError, InvalidValueError
from prefixkv.pool._buffers import Uploaded
from prefixkv.pool._layers import Layer, Layers

_batches: WeakValueDictionary[int, Batch] = WeakValueDictionary()
_numbers = count()


class Batch:
    """One step's arrays on the pool's device. `KVPool.prepare` makes it; one thread at a time may use it.

    Attributes:
        token_ids, positions: int64 `[T]`, the model's inputs. With fixed buffers they are padded with 0.
        query_start, seq_lens: int32 `[S + 1]` and `[S]`.
        seq_indices: int32 `[S]`, or `None` without `max_running`. With fixed buffers it is padded with -1.
    """

    def __init__(self, layers: Layers, arrays: Uploaded) -> None:
        self.token_ids, self.positions = arrays.token_ids, arrays.positions
        self.query_start, self.seq_lens, self.seq_indices = arrays.query_start, arrays.seq_lens, arrays.seq_indices
        self._layers, self._arrays, self._device = layers, arrays, arrays.token_ids.device
        # By the layers' likeness: the inputs that were last found right, and the back end's calls.
        self._checked: dict[int, list[object]] = {}
        self._calls: dict[tuple[int, bool], tuple[Writer, Attender]] = {}
        _batches[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self._handle = torch.full((), number, dtype=torch.int64, device="cpu")

    def slots(self, layer: int) -> Tensor:
        """int64 `[T]`: where `layer` writes, for hosts that run other kernels on `KVPool.caches`."""
        return self._arrays.slots[self._layers.find(layer).group]

    def block_tables(self, layer: int) -> Tensor:
        """int32 `[S, width]`: the blocks that `layer` reads."""
        return self._arrays.tables[self._layers.find(layer).group].block_tables

    def attend(
        self,
        layer: int | Tensor,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        visible_until: Tensor | None = None,
        batch_invariant: bool = False,
    ) -> Tensor:
        """Write the step's `k` and `v` to `layer`, then attend with that layer's window or chunk, and scales.

        `q` is `[T, heads, head_dim]`, `k` is `[T, kv_heads, head_dim]` and `v` is `[T, kv_heads, v_head_dim]`, with
        any strides and the pool's `dtype` and `device`. A `Latent` layer takes no `v`, and a `SharedKV` layer neither
        `k` nor `v`. The result is a contiguous `[T, heads, v_head_dim]`. The options are those of `paged_attention`.

        `layer` may be a 0-d CPU tensor, which `torch.compile` does not look into, so equal layers share one graph.

        Raises:
            InvalidTypeError, InvalidValueError: for a wrong layer, option, dtype, shape or device. Nothing is written.
        """
        if scale is not None and (type(scale) is not float or not 0.0 < scale < 1e38):
            scale = check_number("scale", scale)
        if softcap is not None:
            softcap = check_number("softcap", softcap)
        if type(batch_invariant) is not bool:
            check_type("batch_invariant", batch_invariant, bool)
        options = scale, softcap, sinks, alibi_slopes, visible_until, batch_invariant
        if torch.compiler.is_compiling():  # the compiler can trace custom ops, but not a back end
            return self._trace(layer, q, k, v, options)
        if torch.is_grad_enabled():  # or the pool would keep every step's graph alive
            with torch.no_grad():
                return self._run(self._layers.find(layer), q, k, v, *options)
        return self._run(self._layers.find(layer), q, k, v, *options)

    def _run(
        self, layer: Layer, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float | None, softcap: float | None,
        sinks: Tensor | None, slopes: Tensor | None, visible_until: Tensor | None, batch_invariant: bool,
    ) -> Tensor:  # fmt: skip
        # This runs in every layer, so the checks that can explain a mistake run only if a quick comparison fails.
        tensors = q, k, v, sinks, slopes, visible_until
        seen: list[object]
        seen = [x if x is None else (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else type(x) for x in tensors]
        if seen != self._checked.get(layer.likeness):
            self._check(layer, *tensors)
            self._checked[layer.likeness] = seen
        cache, backend, (tokens, heads, dim) = layer.cache, self._layers.backend, q.shape
        if (calls := self._calls.get((layer.likeness, batch_invariant))) is None:
            write = load(backend).Write(self._arrays.slots[layer.group], cache)
            attend = load(backend).Attend(self._queries(layer, None, batch_invariant), cache)
            calls = self._calls[layer.likeness, batch_invariant] = write, attend
        write, attend = calls
        if visible_until is not None:  # it can differ from layer to layer
            attend = attender(backend, self._queries(layer, visible_until, batch_invariant), cache)
        out = q.new_empty((tokens, heads, cache.v_dim))
        if k is not None:
            write(k, k[..., : cache.v_dim] if v is None else v, cache)
        attend(q, cache, Scoring(scale or dim**-0.5, softcap, sinks, slopes), out, None)
        return out

    def _queries(self, layer: Layer, visible_until: Tensor | None, batch_invariant: bool) -> Queries:
        mask = Mask(layer.spec.window, layer.spec.chunk, visible_until)
        return Queries(self.token_ids.shape[0], self._arrays.tables[layer.group], mask, batch_invariant)

    def _check(
        self, layer: Layer, q: Tensor, k: Tensor | None, v: Tensor | None, sinks: Tensor | None, slopes: Tensor | None,
        visible_until: Tensor | None,
    ) -> None:  # fmt: skip
        tokens, cache, dtypes, device = self.token_ids.shape[0], layer.cache, (self._layers.dtype,), self._device
        check_tensor("q", q, (tokens, layer.spec.num_query_heads or "heads", cache.dim), dtypes, device)
        for name, x, dim in (("k", k, cache.dim), ("v", v, cache.v_dim)):
            if name in layer.inputs:
                check_tensor(name, x, (tokens, cache.kv_heads, dim), dtypes, device)
            elif x is not None:
                source = "its V is the first columns of k" if layer.inputs else "it reads the KV of another"
                raise InvalidValueError(f"this layer takes no {name}: {source}")
        check_heads(q.shape[1], cache.kv_heads)
        check_per_head("sinks", sinks, q.shape[1], device)
        check_per_head("alibi_slopes", slopes, q.shape[1], device)
        if visible_until is not None:
            check_tensor("visible_until", visible_until, (tokens,), INDEX_DTYPES, device)

    def _trace(
        self, layer: int | Tensor, q: Tensor, k: Tensor | None, v: Tensor | None, options: tuple[object, ...]
    ) -> Tensor:
        if not isinstance(layer, Tensor):
            found = self._layers.find(layer)
            layer, v_dims = found.number, [found.cache.v_dim]
        elif layer.dim() or layer.dtype not in INDEX_DTYPES or layer.device.type != "cpu":
            raise InvalidTypeError("layer must be an int, or a 0-d integer tensor on the CPU")
        else:
            v_dims = [v.shape[2]] if v is not None else self._layers.v_dims.get((q.shape[2], int(k is not None)), [])
        if len(v_dims) != 1:
            raise InvalidValueError("these inputs suit no layer, or layers that differ in V: pass layer as an int")
        inputs = (x.detach() if isinstance(x, Tensor) else x for x in (q, k, v, *options))
        out: Tensor = torch.ops.prefixkv.attend_layer(self._handle, layer, v_dims[0], *inputs)
        return out


def _attend_layer(
    handle: Tensor, layer: Tensor, v_dim: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float | None,
    softcap: float | None, sinks: Tensor | None, slopes: Tensor | None, visible_until: Tensor | None,
    batch_invariant: bool,
) -> Tensor:  # fmt: skip
    batch = _batches[int(handle)]
    return batch._run(batch._layers.find(layer), q, k, v, scale, softcap, sinks, slopes, visible_until, batch_invariant)


# The compiler does not see the pool, so it cannot copy it. Being told that the handle is written, it keeps every call,
# and their order. The tag keeps the call out of its own CUDA graphs, which would replay another step's arrays.
_SCHEMA = torch.library.infer_schema(_attend_layer, mutates_args=["handle"])
torch.library.define("prefixkv::attend_layer", _SCHEMA, tags=[torch.Tag.cudagraph_unsafe])
torch.library.impl("prefixkv::attend_layer", "default", _attend_layer)
torch.library.register_fake(
    "prefixkv::attend_layer", lambda _, layer, v_dim, q, *rest: q.new_empty((*q.shape[:2], v_dim))
)
