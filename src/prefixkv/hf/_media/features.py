"""What the decoder gets for a tile's rows: taken from the model's own forward pass, and put back in a step.

The model runs on the tile's tokens twice, with and without its tensors, and is stopped where it calls its decoder.
Whatever differs is the tile's features: the rows of `inputs_embeds` and, as in Qwen3-VL, rows for deeper layers.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prefixkv.errors import InvalidValueError, PrefixKVError, StateError
from prefixkv.hf._media.modalities import Modality
from prefixkv.hf._media.tiles import Inputs
from prefixkv.hf._nested import map_tensors, tensors_in
from prefixkv.hf._survey import attributes_restored, wrapping

_MISFITS = ValueError, TypeError, LookupError, AttributeError, RuntimeError  # What models raise for wrong tensors.


@dataclass(frozen=True)
class Features:
    """Arguments of the decoder. Each tensor has one row for each placeholder."""

    of_all_rows: dict[str, Tensor]
    """Those that the decoder takes as `[1, tokens, ...]`."""
    of_media_rows: dict[str, Any]
    """Those that it takes for the placeholders alone."""

    def __getitem__(self, rows: slice) -> Features:
        return Features(*map_tensors(lambda x: x[rows], (self.of_all_rows, self.of_media_rows)))

    def copy(self) -> Features:
        return Features(*map_tensors(Tensor.clone, (self.of_all_rows, self.of_media_rows)))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in tensors_in((self.of_all_rows, self.of_media_rows)))


class _Stopped(BaseException):
    """Ends a forward pass early. No `except Exception` in the model may catch it."""


def encode_tile(
    model: Any, modality: Modality, name: str, tokens: Tensor, is_placeholder: Tensor, inputs: Inputs
) -> Features:
    """`tokens` start and end with text. Raises `InvalidValueError` with the reason if rows cannot carry the tile."""
    needed, counts = int(is_placeholder.sum()), list[int]()
    try:
        plain = _arguments_of_decoder(model, tokens, {})
        with _counting_rows(model, modality, counts.append):
            merged = _arguments_of_decoder(model, tokens, inputs)
    except (PrefixKVError, torch.OutOfMemoryError):
        raise
    except _MISFITS as error:
        mismatch = f"gives {counts[0]} embeddings for {needed} placeholders" if counts and counts != [needed] else None
        reason = mismatch or f"cannot be encoded ({type(error).__name__}: {error})"
        raise InvalidValueError(f"{name} {reason}: is the processor this model's?") from error
    features = Features({}, {})
    for argument, value in merged.items():
        if _are_equal(value, base := plain.get(argument)):
            continue
        if isinstance(value, Tensor) and value.shape[:2] == (1, len(tokens)):
            others = value[0, ~is_placeholder]
            if _are_equal(others, torch.zeros_like(others) if base is None else base[0, ~is_placeholder]):
                features.of_all_rows[argument] = value[0, is_placeholder]
                continue
        elif base is None and argument not in inputs and all(x.shape[:1] == (needed,) for x in tensors_in(value)):
            features.of_media_rows[argument] = value
            continue
        elif argument in inputs and argument not in inspect.signature(model.get_decoder().forward).parameters:
            continue  # Handed down among `**kwargs`, and meant for the encoder.
        raise InvalidValueError(f"{name} changes the decoder's {argument} beyond its placeholders' rows")
    if "inputs_embeds" not in features.of_all_rows:
        raise InvalidValueError(f"{name} does not reach the model's decoder through inputs_embeds")
    return features


def count_rows(model: Any, modality: Modality, name: str, tokens: Tensor, inputs: Inputs) -> int:
    """How many placeholders the tile fills. Raises `InvalidValueError` unless its encoder tells."""
    counts = []

    def stop(count: int) -> None:
        counts.append(count)
        raise _Stopped

    with suppress(*_MISFITS), _counting_rows(model, modality, stop):
        _arguments_of_decoder(model, tokens, inputs)
    if not counts:
        raise InvalidValueError(f"the placeholders of {name} cannot be counted: give Engine the whole processor")
    return counts[0]


@contextmanager
def merging(model: Any, parts: list[tuple[int, Features]]) -> Iterator[None]:
    """In the next forward pass, give the decoder each of the features from that row on. They are in order of rows."""
    calls = []

    def forward(decoder: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls.append(decoder)
        num_rows = kwargs["inputs_embeds"].shape[1]
        for name, like in {name: x for _, part in parts for name, x in part.of_all_rows.items()}.items():
            base = kwargs.get(name)
            kwargs[name] = like.new_zeros((1, num_rows, *like.shape[1:])) if base is None else base.clone()
        for row, part in parts:
            for name, value in part.of_all_rows.items():
                kwargs[name][0, row : row + len(value)] = value
        for name in {name for _, part in parts for name in part.of_media_rows}:
            values = [part.of_media_rows[name] for _, part in parts if name in part.of_media_rows]
            kwargs[name] = map_tensors(lambda *each: torch.cat(each), *values)
        return own(*args, **kwargs)

    with wrapping([model.get_decoder()], forward):
        yield
    if len(calls) != 1:
        raise StateError(f"the model called its decoder {len(calls)} times, so its media were not merged")


def _arguments_of_decoder(model: Any, tokens: Tensor, inputs: Inputs) -> dict[str, Any]:
    """Empty if the pass ends before the decoder."""
    found: dict[str, Any] = {}

    def stop(decoder: Any, own: Any, /, *args: Any, **kwargs: Any) -> None:
        found.update(kwargs)
        raise _Stopped

    def to_model(x: Tensor) -> Tensor:
        return x.to(model.device, model.dtype if x.is_floating_point() and x.ndim > 1 else None)

    positions = torch.arange(len(tokens), device=tokens.device)[None]
    with suppress(_Stopped), attributes_restored([model, model.base_model]), wrapping([model.get_decoder()], stop):
        # Not through `__call__`: the owner's hooks on the model are for whole steps.
        model.forward(input_ids=tokens[None], position_ids=positions, use_cache=False, **map_tensors(to_model, inputs))
    return found


def _counting_rows(model: Any, modality: Modality, report: Callable[[int], None]) -> AbstractContextManager[None]:
    def count(owner: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = own(*args, **kwargs)
        if tensors := tensors_in(getattr(output, "pooler_output", None)):
            report(sum(x.shape[:-1].numel() for x in tensors))
        return output

    method = f"get_{modality.name}_features"
    return wrapping([model.base_model] if hasattr(model.base_model, method) else [], count, method)


def _are_equal(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        ours, theirs = tensors_in(first), tensors_in(second)
        if isinstance(first, Tensor) or isinstance(second, Tensor) or len(ours) != len(theirs):
            return False
        return all(map(_are_equal, ours, theirs)) if ours else bool(first == second)
    return first.shape == second.shape and torch.allclose(first, second.to(first.dtype), 0, 0, equal_nan=True)
