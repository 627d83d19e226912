"""Attention over a paged KV cache: one call for prefill, prefill after a hit and decode, on three back ends."""

from prefixkv.attention._api import paged_attention, write_kv

__all__ = ["paged_attention", "write_kv"]
