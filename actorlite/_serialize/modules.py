"""Lets a torch module stand for its `state_dict()`, as a source or as a target."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from actorlite._serialize.outline import tensors_in
from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.streams import Streams, in_torch_streams


def is_module(value: object) -> bool:
    return getattr(sys.modules.get("torch.nn"), "Module", None) in type(value).__mro__


def state_of(module: Any) -> dict[str, Any]:
    state: dict[str, Any] = module.state_dict(keep_vars=True)
    return state


class ModuleState(dict[str, Any]):
    """Holds the state of a module to be filled, and raises ValueError if a write would be lost."""

    def __init__(self, module: Any, path: str) -> None:
        super().__init__(state_of(module))
        self.setters = {k: f for k, f in extra_state_setters(module).items() if k in self}
        for key, again in state_of(module).items():
            if key in self.setters or again is self.get(key):
                continue
            if _addresses(again) != _addresses(self.get(key)):
                raise ValueError(
                    f"{path} gives a new copy of {key!r} each time, so it cannot be filled in "
                    "place. Read the value without into=, and pass it to load_state_dict()."
                )


def extra_state_setters(module: Any) -> dict[str, Callable[[Any], object]]:
    no_setter = sys.modules["torch.nn"].Module.set_extra_state
    return {
        f"{name}._extra_state" if name else "_extra_state": part.set_extra_state
        for name, part in module.named_modules(remove_duplicate=False)
        if type(part).set_extra_state is not no_setter
    }


def hand_over_extra_state(
    setters: Mapping[str, Callable[[Any], object]], state: Mapping[str, Any], streams: Streams
) -> None:
    """Call each setter, behind any fill that is queued on these streams."""
    with in_torch_streams(streams):
        for key, setter in setters.items():
            setter(state[key])


def _addresses(value: object) -> list[int]:
    """Return the addresses of a value's tensors, leaving out those that no read can fill."""
    found = []
    for tensor in tensors_in(value):
        library = libraries.name_of(tensor)
        if library and (library != "torch" or libraries.is_plain_torch(tensor)):
            found.append(libraries.BY_NAME[library].describe(tensor).address)
    return found
