"""Carries what is not a tensor with a version: its `meta`, and a module's extra state."""

import hashlib
import io
import pickle
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

import msgspec

from actorlite._core.text import clean_text
from actorlite._errors import SerializationError
from actorlite._rpc.messages import MetaSummary
from actorlite._serialize.by_value.pickler import CodePickler
from actorlite._serialize.modules import extra_state_setters, hand_over_extra_state, is_module
from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.arrays.streams import Streams

EXTRA_STATE = "_extra_state"  # the last part of the name that torch gives it
_LONGEST_SHOWN = 1000  # of a meta, in an error
LARGEST_META = 1 << 20
LARGEST_EXTRA_STATE = 16 << 20  # it goes in one frame with a manifest


def is_extra_state(name: object) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] == EXTRA_STATE


def dump_meta(meta: object) -> tuple[bytes, MetaSummary | None]:
    if meta is None:
        return b"", None
    data = _dump("meta", meta, LARGEST_META)
    try:  # pickles of equal values can differ, as by the order of a dict
        canonical = msgspec.msgpack.encode(meta, enc_hook=_plain, order="deterministic")
    except (TypeError, OverflowError, ValueError, RecursionError):
        canonical = data
    return data, MetaSummary(
        hashlib.sha256(canonical).digest(), clean_text(repr(meta)[:_LONGEST_SHOWN])
    )


def dump_extras(extras: Mapping[str, Any]) -> bytes:
    return _dump("The extra state", dict(extras), LARGEST_EXTRA_STATE) if extras else b""


def copied(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Copy extra state out of a lazy source, which may go on to change it."""
    return load_extras([dump_extras(extras)]) if extras else {}


def load(what: str, data: bytes) -> Any:
    try:
        return pickle.loads(data) if data else None
    except Exception as error:
        raise SerializationError(
            f"{what} cannot be rebuilt in this process: {type(error).__name__}: {error}."
        ) from error


def load_extras(pickles: list[bytes]) -> dict[str, Any]:
    """Merge the ranks' extra state. Of those that have a name, the first counts."""
    found = (load("A version's extra state", data) or {} for data in reversed(pickles))
    return {name: value for extras in found for name, value in extras.items()}


def set_extras(target: Any, extras: Mapping[str, Any], streams: Streams) -> None:
    """Give a module or a mapping the extra state that it has names for."""
    if is_module(target):
        setters = extra_state_setters(target)
        hand_over_extra_state({n: setters[n] for n in setters if n in extras}, extras, streams)
        return
    for name, value in extras.items():
        if _are_alike(mine := target[name], value):
            tensors.assign(libraries.BY_NAME[_kind(mine)].describe(mine), value, streams)
        elif isinstance(target, MutableMapping):
            target[name] = value
        else:
            raise ValueError(f"{name!r} cannot be replaced in a {type(target).__name__}.")


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else _dump("meta", value, LARGEST_META)


def _kind(value: object) -> str:
    return libraries.name_of(value) or ""


def _are_alike(one: Any, other: Any) -> bool:
    is_pair = "" != _kind(one) == _kind(other)
    return is_pair and (one.shape, one.dtype) == (other.shape, other.dtype)


def _dump(what: str, value: object, most: int) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled: {type(error).__name__}: {error}") from error
    if (size := file.tell()) > most:
        raise ValueError(
            f"{what} takes {size:,} bytes, and the limit is {most:,}. Publish it as tensors."
        )
    return file.getvalue()


class _Pickler(CodePickler):
    def reducer_override(self, obj: Any) -> Any:
        if _kind(obj) == "torch" and obj.is_cuda:  # torch would bring it back on the same index
            return _on_own_gpu, (obj.detach().cpu(),)
        return super().reducer_override(obj)


def _on_own_gpu(tensor: Any) -> Any:
    return tensor.cuda() if sys.modules["torch"].cuda.is_available() else tensor
