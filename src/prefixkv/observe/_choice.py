"""From a router's name to its format, and to the keys by which a front end asks it about a prompt."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from prefixkv._checks import check_type, describe
from prefixkv.core.cache.kinds import Kinds
from prefixkv.core.values.digest import digest
from prefixkv.core.values.prompt import Prompt
from prefixkv.errors import InvalidValueError
from prefixkv.observe._dynamo import Dynamo
from prefixkv.observe._llm_d import LlmD
from prefixkv.observe._router import Router, adapter_key, salt_key
from prefixkv.observe._wire import Format, Vllm

RouterName = Literal["dynamo", "llm-d"]
_ROUTERS: dict[str, type[Router]] = {"dynamo": Dynamo, "llm-d": LlmD}


@dataclass(frozen=True, slots=True)
class RouterKeys:
    """What a router knows a prompt by, besides its tokens."""

    adapter: str | None
    """The adapter's name."""
    salt: str | None = field(repr=False)
    """The cache salt."""
    media: tuple[str, ...]
    """The identifier of each of `prompt.media`. Dynamo's `mm_hash` is `int(identifier[:16], 16)`."""


def router_keys(prompt: Prompt, router: RouterName, *, clear_salts: bool = False) -> RouterKeys:
    """Spell the adapter, salt and media of `prompt` as an `EventPublisher` with these arguments does.

    Raises `InvalidTypeError` or `InvalidValueError` for an argument that cannot be used.
    """
    check_type("prompt", prompt, Prompt)
    check_type("clear_salts", clear_salts, bool)
    media_key, adapter, salt = _router_named(router).media_key, prompt.adapter, prompt.salt
    return RouterKeys(
        None if adapter is None else adapter_key(adapter.name),
        None if salt is None else salt_key(digest(salt), salt if clear_salts else None),
        tuple(media_key(span.digest) for span in prompt.media),
    )


def choose_format(
    router: str | None, kinds: Kinds, medium: str, topic: str, pod: str | None, served_model: str | None
) -> Format:
    named = None if router is None else _router_named(router)
    if named is LlmD:
        return LlmD(topic, medium, pod, served_model)
    if pod is not None or served_model is not None:
        raise InvalidValueError('pod and served_model make the topic for llm-d: pass router="llm-d", or leave them out')
    return Vllm(topic, medium, kinds) if named is None else named(topic, medium)


def _router_named(router: object) -> type[Router]:
    if not isinstance(router, str) or router not in _ROUTERS:
        raise InvalidValueError(f"router must be {' or '.join(map(repr, _ROUTERS))}, not {describe(router)}")
    return _ROUTERS[router]
