"""Shorthand for the small cases: block size 4, and `ids(1, 9)` for the tokens 1 to 9."""

from dataclasses import dataclass

from prefixkv import BlockManager, GroupKind

P = 99  # A placeholder id.


@dataclass(frozen=True)
class Stepped(GroupKind):
    """A kind that the library does not know, with no more than it must define: a query reads two steps of `size`."""

    size: int
    name = "stepped"

    @property
    def key_field(self):
        return f"stepped {self.size}"

    def first_position(self, query):
        return (query // self.size - 1) * self.size * (query >= self.size)


def ids(first, last):
    return list(range(first, last + 1))


def make(num_blocks=64, **options):
    return BlockManager(num_blocks, 4, **options)


def run(manager, *sequences, **options):
    """Plan and commit one step."""
    with manager.plan(sequences, **options) as step:
        pass
    manager.check()
    return step


def start(manager, prompt, **options):
    """A live sequence with all of `prompt` computed."""
    seq = manager.open(prompt, **options)
    while seq.num_pending:
        assert run(manager, seq).sequences == [seq]
    return seq


def warm(manager, prompt, **options):
    """Open, compute, commit and close. Returns the hit."""
    with start(manager, prompt, **options) as seq:
        return seq.num_cached


def hit(manager, prompt, **options):
    """The hit that a real plan gets, leaving nothing published."""
    with manager.open(prompt, **options) as seq:
        step = manager.plan([seq])
        assert step.sequences == [seq]
        cached = seq.num_cached
        assert step.positions[0] == cached
        step.abort()
    manager.check()
    return cached


def press(manager, blocks):
    """Hold so many blocks at once, and free them again."""
    with manager.open([7777] * (4 * blocks // len(manager.groups)), store=False) as seq:
        assert run(manager, seq).ready == [seq]
