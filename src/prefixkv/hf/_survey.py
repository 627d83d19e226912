"""One quick walk over a model's modules, to see what its owner has changed since the last call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

# The children through which a PEFT layer reaches the module that it wraps. Its others belong to adapters.
WRAPPED = ("base_layer", "original_module", "token_adapter")


class Survey:
    """The model's modules by path. Paths skip PEFT's wrappers, so loading an adapter does not rename a weight.

    Attributes:
        base: the modules of the base model.
        adapted: the PEFT layers that wrap some of them.
        training: those of both kinds that are in training mode.
        compiled: those that `torch.compile` has changed, each with the attributes that would undo it.
    """

    def __init__(self, model: Any) -> None:
        self.base: list[tuple[str, Any]] = []
        self.adapted: list[tuple[str, Any]] = []
        self.training: list[Any] = []
        self.compiled: list[tuple[Any, dict[str, Any]]] = []
        pending = [("", model)]
        for entry in pending:
            path, module = entry
            if module.training:
                self.training.append(module)
            if module._compiled_call_impl is not None:
                self.compiled.append((module, {"_compiled_call_impl": None}))
            if original := getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None):
                self.compiled.append((module, {"forward": original}))
            children = module._modules
            if hasattr(type(module), "adapter_layer_names"):
                self.adapted.append(entry)
                pending += [(path, children[name]) for name in WRAPPED if children.get(name) is not None]
            else:
                self.base.append(entry)
                if children:
                    pending += [(f"{path}.{name}", child) for name, child in children.items() if child is not None]


@contextmanager
def overriding(modules: Iterable[Any], **values: Any) -> Iterator[None]:
    """Set plain attributes of modules or configs, and put back exactly what was there.

    `eval()` and PEFT's `set_adapter` cannot be undone exactly (the second resets `requires_grad`), and are too slow
    for every step.
    """
    states: list[dict[str, Any]] = [module.__dict__ for module in modules]
    saved = [(state, {name: state[name] for name in values if name in state}) for state in states]
    try:
        for state, _ in saved:
            state.update(values)
        yield
    finally:
        for state, before in saved:
            if len(before) < len(values):
                for name in values:
                    state.pop(name, None)
            state.update(before)


@contextmanager
def wrapping(modules: Iterable[Any], wrapper: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """Call `wrapper(module, its own method, *args, **kwargs)` in place of each module's method."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(overriding([module], **{method: partial(wrapper, module, getattr(module, method))}))
        yield


@contextmanager
def attributes_restored(modules: Iterable[Any]) -> Iterator[None]:
    """`generate` and its helpers leave notes on some models, such as the offsets of their positions."""
    states = [(vars(module), dict(vars(module))) for module in modules]
    try:
        yield
    finally:
        for state, before in states:
            for name in state.keys() - before.keys():
                del state[name]
            state.update(before)


def with_copies(modules: Collection[Any], copies: dict[Any, Any]) -> list[Any]:
    """The modules, and the keys of `copies` whose originals are among them."""
    return [*modules, *(copy for copy, original in copies.items() if original in modules)]
