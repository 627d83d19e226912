"""Keeps the cache's identity in step with a model that its owner can change between any two calls."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any

from prefixkv.hf._attention import custom_attention
from prefixkv.hf._identity import identify, stamp
from prefixkv.hf._interrupts import Interrupts
from prefixkv.hf._patches import find_global_hooks, find_hooks, same_objects, shared_code
from prefixkv.hf._runner import Runner
from prefixkv.hf._structure import WITHOUT_EFFECT, Structure, describe_config, own_packages


@dataclass(frozen=True)
class Identity:
    """The names of all that a model computes with."""

    shared: str
    """For what every process names alike: weights, config, modules and attributes."""
    local: str | None
    """For the whole, if the model also has hooks or other code of its owner's. No other process has this name."""


class Watch:
    """Takes a quick look at the model on each call, and a full one if that finds a change.

    It holds on to the objects that it saw last, so a new object can never be taken for an old one at its address.
    """

    identity: Identity

    def __init__(self, runner: Runner, reads_weights: bool, interrupts: Interrupts) -> None:
        self._runner, self._reads_weights = runner, reads_weights
        self._modules = self._find_modules()  # As the runner examined them.
        self._examined: object = None
        self._stamp: object = None
        self._code: list[Any] = []
        self._attached: list[Any] = []
        self._shared, self._has_unnamed, self._must_refresh = "", False, False
        self.check(interrupts)

    def check(self, interrupts: Interrupts, *, refresh: bool = False) -> None:
        """Make `identity` a new object if anything may have changed. If it raises, the next call starts again.

        With `refresh`, look at all that a quick look misses. What a hook's own state does cannot be seen even then.
        """
        runner = self._runner
        self._must_refresh |= refresh
        if not same_objects(modules := self._find_modules(), self._modules):
            self._stamp = None
            runner.examine_again(interrupts)
            self._modules, self._examined = modules, None
        now, code, attached = stamp(runner.survey), self._find_code(), self._find_attached()
        if self._must_refresh or now != self._stamp or not same_objects(code, self._code):
            self._stamp = None
            self._name(interrupts)
            self._stamp, self._code, self._must_refresh = stamp(runner.survey), code, False
        elif same_objects(attached, self._attached):
            return
        self._attached = attached
        is_local = attached or self._has_unnamed or not self._reads_weights
        self.identity = Identity(self._shared, f"{self._shared}+{secrets.token_hex(16)}" if is_local else None)

    def _name(self, interrupts: Interrupts) -> None:
        runner = self._runner
        with interrupts.allowed():
            structure = Structure(runner.model, runner.survey)
        settings = describe_config(runner.model.config), structure.changes
        if self._examined is None:
            self._examined = settings
        elif self._must_refresh and settings != self._examined:
            runner.examine_again(interrupts)
            self._examined = settings
        with interrupts.allowed():
            shared = identify(runner.model, runner.survey, structure.changes) if self._reads_weights else ""
        self._shared, self._has_unnamed = shared, bool(structure.unnamed)

    def _find_modules(self) -> list[Any]:
        modules = [module for _, module in self._runner.survey.base]
        configs = [vars(module).get("config") for module in modules]
        return [*modules, *map(type, modules), *configs, *custom_attention(self._runner.configs)]

    def _find_code(self) -> list[Any]:
        """The functions that the modules call, whether they are kept in an instance, a class or a Python module."""
        model, survey = self._runner.model, self._runner.survey
        code = []
        for _, module in survey.base:
            attributes = vars(module)
            for name in attributes.keys() - WITHOUT_EFFECT:
                if callable(attributes[name]):
                    code += [module, name, attributes[name]]
        classes = [type(module) for _, module in (*survey.base, *survey.adapted)]
        for _, namespace in shared_code(classes, own_packages(model)):
            code += filter(callable, namespace.values())
        return code

    def _find_attached(self) -> list[Any]:
        runner = self._runner
        hooks = find_hooks(module for _, module in runner.survey.base)
        return [*find_global_hooks(), *hooks, *runner.adapters.find_attached(runner.survey)]
