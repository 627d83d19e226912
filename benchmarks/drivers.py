"""prefixkv behind the small interface through which the benchmarks drive every manager.

- `serve(tokens)` takes one request from arrival to release, and returns its hit.
- `native(array)` gives the container of tokens that the manager takes fastest.
- `begin(prompts)` prefills a batch, and `decode(tokens)` adds one token to each of its sequences.
- `churn(at, prompt, tokens)` is a decode step in which the sequence at this index leaves, and `prompt` is prefilled.
- `speculate(counts, tokens, drafts)` is a step that keeps some drafts of each sequence, and gives it new ones.
"""

import importlib
import sys
from pathlib import Path
from unittest.mock import patch

import prefixkv

POOL_TOKENS = 2**21


def import_copy(directory):
    """Import the `prefixkv` in `directory` beside the installed one, so that the two can take turns."""
    with patch.dict(sys.modules), patch.object(sys, "path", [str(directory), *sys.path]):
        for name in [name for name in sys.modules if name.partition(".")[0] == "prefixkv"]:
            del sys.modules[name]
        return importlib.import_module("prefixkv")


def both_builds():
    if not prefixkv.COMPILED:
        sys.exit("this compares both builds, so run it where the compiled one is installed, as by `make peers`")
    return {"compiled": prefixkv, "uncompiled": import_copy(Path(__file__).parents[1] / "src")}


class PrefixKV:
    """Pays for all that a host needs: the prompt's checks, every array of the step, commit and close."""

    def __init__(self, block_size=16, pool_tokens=POOL_TOKENS, package=prefixkv, **options):
        groups = len(options.get("windows", (None,)))
        self.manager = package.BlockManager(pool_tokens // block_size * groups, block_size, **options)
        self.prompt = package.Prompt
        self.groups = range(groups)
        self.batch = []

    def native(self, tokens):
        return tokens.copy()  # Fresh in the CPU's cache, as a peer's converted copy is.

    def serve(self, tokens, **fields):
        sequence = self.manager.open(self.prompt(tokens, **fields))
        with self.manager.plan([sequence]) as step:
            for group in self.groups:
                step.slots(group), step.block_tables(group)
        sequence.close()
        return sequence.num_cached

    def begin(self, prompts):
        self.batch = [self.manager.open(tokens) for tokens in prompts]
        while any(sequence.num_pending for sequence in self.batch):
            self.manager.plan(self.batch).commit()
        for sequence in self.batch:
            sequence.append(0)

    def decode(self, tokens):
        with self.manager.plan(self.batch) as step:
            for group in self.groups:
                step.slots(group), step.block_tables(group)
            step.append(tokens)

    def churn(self, at, prompt, tokens):
        self.batch.pop(at).close()
        self.batch.append(self.manager.open(prompt))
        self.decode(tokens)

    def speculate(self, counts, tokens, drafts):
        with self.manager.plan(self.batch) as step:
            for group in self.groups:
                step.slots(group), step.block_tables(group)
            if hasattr(step, "accept"):
                step.accept(counts, tokens, drafts)
            else:  # An earlier release.
                for sequence, count in zip(self.batch, counts):
                    sequence.truncate(sequence.num_computed + 1 + count)
                step.append(tokens)
                for sequence, following in zip(self.batch, drafts):
                    sequence.append(following, draft=True)

    def end(self):
        for sequence in self.batch:
            sequence.close()
