"""Defines handles, which present an actor's methods as attributes."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from actorlite._calls import methods, submit
from actorlite._calls.process import Process
from actorlite._calls.submit import Signature
from actorlite._core.operation import Operation
from actorlite._core.text import suggest
from actorlite._data.objects import pickle_scalars
from actorlite._errors import (
    ActorDiedError,
)
from actorlite._rpc.messages import Actor, Target
from actorlite._rpc.messages import Method as MethodInfo

A_co = TypeVar("A_co", covariant=True)


def calling_process(signature: Signature) -> Process:
    if Process.current is None:
        raise ActorDiedError(
            f"Cannot call {signature.label}(): its runtime has been shut down, or is not that "
            "of this process. Spawn and call actors inside `async with al.start():`."
        )
    return Process.current


class Method:
    """Stands for `actor.method`. Calling it sends the call, and returns a Ref or a Stream."""

    __slots__ = ("_actor", "_signature")

    def __init__(self, actor: Actor, signature: Signature) -> None:
        self._actor = actor
        self._signature = signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        process = Process.current or calling_process(signature)
        arguments = (not kwargs and pickle_scalars(args, (args, kwargs))) or submit.pack_arguments(
            process.objects, signature, args, kwargs
        )
        return submit.send(process, self._actor, signature, arguments)

    @property
    def remote(self) -> NoReturn:
        raise AttributeError(
            f"There is no .remote. Call it as it is: actor.{self._signature.name}()."
        )

    def __repr__(self) -> str:
        return f"<method {self._signature.label} of an actor>"


class Handle(Generic[A_co]):
    """Stands for an actor in any process. Each public attribute is one of its methods."""

    __slots__ = ("_actorlite", "__dict__", "__weakref__")

    def __init__(self, actor: Actor) -> None:
        self._actorlite = actor

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith(("__", "_actorlite")):
            raise AttributeError(name)  # Python is probing for a protocol
        method = self.__dict__[name] = Method(self._actorlite, signature_of(self._actorlite, name))
        return method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Method(self._actorlite, signature_of(self._actorlite, "__call__"))(*args, **kwargs)

    def __dir__(self) -> list[str]:
        methods = self._actorlite.methods.items()
        return [name for name, method in methods if method.is_certain and name[:1] != "_"]

    def __eq__(self, other: object) -> bool:
        if type(other) is not Handle or type(self) is not Handle:
            return self is other
        return self._actorlite.peer == other._actorlite.peer

    def __hash__(self) -> int:
        return hash(self._actorlite.peer)

    def __repr__(self) -> str:
        actor = self._actorlite
        return f"<Handle to {actor.name}{'' if actor.restartable else f' (pid {actor.pid})'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._actorlite,)


def actor_of(verb: str, handle: object) -> Actor:
    if type(handle) is Handle:
        return handle._actorlite
    hint = " Await the spawn to get one." if isinstance(handle, Operation) else ""
    raise TypeError(f"al.{verb}() takes an actor's handle, not {type(handle).__name__}.{hint}")


def signature_of(actor: Actor, name: str) -> Signature:
    method = actor.methods.get(name)
    # Tools such as IPython probe for private names, and would call whatever they found.
    if method is None and actor.has_getattr and name[:1] != "_" and name.isprintable():
        method = MethodInfo()
    if method is None and name == "__call__":
        raise TypeError(f"{actor.name} has no __call__. Call a method, as in actor.method().")
    if method is None:
        public = (known for known in actor.methods if not known.startswith("_"))
        hint = suggest(name, public)
        if name in ("stop", "kill", "stats", "watch"):
            hint = f"actorlite's verbs are functions: al.{name}(actor)."
        raise AttributeError(f"{actor.name} has no method {name!r}. {hint}")
    label, kind = f"{actor.name}.{name}", (method.streams, method.urgent)
    return Signature(Target.METHOD, name, label, method.parameters, *kind, not any(kind))


def signature_for(actor: Actor, fn: Any) -> Signature:
    """Describe a call by `al.call`. A function that is no method goes as the first argument."""
    scope, _, name = getattr(fn, "__qualname__", type(fn).__name__).rpartition(".")
    if name in actor.methods and _names_a_method(fn, scope, name, actor):
        return signature_of(actor, name)
    target = Target.ASYNC_FUNCTION if inspect.iscoroutinefunction(fn) else Target.FUNCTION
    method, label = methods.describe(fn, skip=1), f"{actor.name}.{name}"
    return Signature(target, name, label, (name, *method.parameters), method.streams, method.urgent)


def _names_a_method(fn: Any, scope: str, name: str, actor: Actor) -> bool:
    """Return whether `fn` is `Cls.method`, for one of the actor's classes or a protocol."""
    if inspect.ismethod(fn) and not isinstance(fn.__self__, type):
        return False
    cls: Any = sys.modules.get(getattr(fn, "__module__", ""))
    for part in scope.split("."):
        cls = getattr(cls, part, None)  # None for a class that was defined in a function
    if hasattr(fn, "__wrapped__") and cls is not None and getattr(cls, name, fn) != fn:
        return False  # a method that has been wrapped since, and has taken its name
    return scope in actor.classes or getattr(cls, "_is_protocol", False)
