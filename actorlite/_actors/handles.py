"""Handles, and the verbs that take one: `call`, `stop`, `kill`."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Coroutine
from typing import Any, Generic, NamedTuple, TypeVar, overload

from actorlite._actors import calls, settings
from actorlite._actors.calls import Signature
from actorlite._actors.process import Process
from actorlite._errors import ActorDiedError
from actorlite._objects.refs import Ref
from actorlite._wire.link import Request
from actorlite._wire.messages import Cause, LastCall, Stop, Target
from actorlite._wire.operation import Operation, nothing
from actorlite._wire.pending import settled

T = TypeVar("T")
A_co = TypeVar("A_co", covariant=True)

Methods = dict[str, tuple[str, ...]]  # each method's positional parameters


class Actor(NamedTuple):
    """What a handle knows."""

    peer: str
    name: str
    pid: int
    methods: Methods
    classes: list[str]  # the qualified names of its class and the bases


def methods_of(cls: type, instance: object = None) -> Methods:
    """Found without running a property or a __getattr__ of the user's."""
    methods: Methods = {}
    for base in reversed(cls.__mro__[:-1]):
        for name, member in vars(base).items():
            static = isinstance(member, staticmethod)
            if isinstance(member, classmethod | staticmethod):
                methods[name] = calls.parameter_names(member.__func__, skip=not static)
            elif isinstance(member, types.FunctionType):
                methods[name] = calls.parameter_names(member, skip=1)
            elif _is_method(member):
                methods[name] = ()
            else:
                methods.pop(name, None)
    for name, member in getattr(instance, "__dict__", {}).items():
        if _is_method(member) and isinstance(name, str):
            methods[name] = ()
    return methods


def _is_method(member: object) -> bool:
    wrappers = (functools.partialmethod, functools.singledispatchmethod)
    return isinstance(member, wrappers) or (callable(member) and not isinstance(member, type))


class Method:
    """`actor.method`. Calling it sends the call, and returns a Ref at once."""

    __slots__ = ("_peer", "_signature")

    def __init__(self, peer: str, signature: Signature) -> None:
        self._peer = peer
        self._signature = signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Ref[Any]:
        process, signature = Process.current, self._signature
        if process is None:
            raise ActorDiedError(
                f"Cannot call {signature.label}(): its runtime has been shut down, or is not that "
                "of this process. Spawn and call actors inside `async with al.start():`."
            )
        arguments = None
        if args or kwargs:
            arguments = calls.pack_arguments(process.objects, signature, args, kwargs)
        return calls.send(process, self._peer, signature, arguments)

    def __repr__(self) -> str:
        return f"<method {self._signature.label} of an actor>"


class Handle(Generic[A_co]):
    """An actor, as seen from any process. Each public attribute is one of its methods."""

    __slots__ = ("_actorlite", "__dict__", "__weakref__")

    def __init__(self, actor: Actor) -> None:
        self._actorlite = actor

    def __getattr__(self, name: str) -> Method:
        if name.startswith("__") or name == "_actorlite":
            raise AttributeError(name)  # Python is probing for a protocol
        method = self.__dict__[name] = _method(self._actorlite, name)
        return method

    def __dir__(self) -> list[str]:
        return [name for name in self._actorlite.methods if not name.startswith("_")]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle):
            return NotImplemented
        return self._actorlite.peer == other._actorlite.peer

    def __hash__(self) -> int:
        return hash(self._actorlite.peer)

    def __repr__(self) -> str:
        return f"<Handle to {self._actorlite.name} (pid {self._actorlite.pid})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._actorlite,)


def _method(actor: Actor, name: str) -> Method:
    if name not in actor.methods:
        public = (known for known in actor.methods if not known.startswith("_"))
        hint = settings.suggest(name, public)
        if name in ("stop", "kill", "stats"):
            hint = f"actorlite's verbs are functions: al.{name}(actor)."
        raise AttributeError(f"{actor.name} has no method {name!r}. {hint}")
    label = f"{actor.name}.{name}"
    return Method(actor.peer, Signature(Target.METHOD, name, label, actor.methods[name]))


def actor_of(verb: str, handle: object) -> Actor:
    if isinstance(handle, Handle):
        return handle._actorlite
    hint = " Await the spawn to get one." if isinstance(handle, Operation) else ""
    raise TypeError(f"al.{verb}() takes an actor's handle, not {type(handle).__name__}.{hint}")


@overload
def call(
    actor: Handle[Any], fn: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any
) -> Ref[T]: ...
@overload
def call(actor: Handle[Any], fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Ref[T]: ...
def call(actor: Handle[Any], fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Ref[Any]:
    """Call `Cls.method` by name, or run any other function as `fn(instance, ...)` in the actor."""
    known = actor_of("call", actor)
    if not callable(fn) or isinstance(fn, Method):
        raise TypeError(f"al.call() takes Cls.method or a function of the instance, not {fn!r}.")
    scope, _, name = getattr(fn, "__qualname__", type(fn).__name__).rpartition(".")
    if name in known.methods and _names_a_method(fn, scope, name, known):
        return _method(known, name)(*args, **kwargs)
    target = Target.ASYNC_FUNCTION if inspect.iscoroutinefunction(fn) else Target.FUNCTION
    parameters = (name, *calls.parameter_names(fn, skip=1))
    signature = Signature(target, name, f"{known.name}.{name}", parameters)
    return Method(known.peer, signature)(fn, *args, **kwargs)


def _names_a_method(fn: Any, scope: str, name: str, actor: Actor) -> bool:
    """Whether `fn` is `Cls.method`, for one of the actor's classes or for a protocol."""
    if inspect.ismethod(fn) and not isinstance(fn.__self__, type):
        return False
    cls: Any = sys.modules.get(getattr(fn, "__module__", ""))
    for part in scope.split("."):
        cls = getattr(cls, part, None)  # None for a class that was defined in a function
    if hasattr(fn, "__wrapped__") and cls is not None and getattr(cls, name, fn) != fn:
        return False  # a method that has been wrapped since, and has taken its name
    return scope in actor.classes or getattr(cls, "_is_protocol", False)


def stop(actor: Handle[Any], grace: float = 10) -> Operation[None]:
    """Finish the calls sent so far, leave the actor's context manager, and end its process.

    It is killed after `grace` seconds. The wait ends when it and its subprocesses are gone.
    """
    return _end("stop", actor, settings.duration("grace", grace))


def kill(actor: Handle[Any]) -> Operation[None]:
    """End the actor at once. The wait ends when it and its subprocesses are gone."""
    return _end("kill", actor, None)


class _Ending(Request[Any]):
    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        self.settle(None)  # the driver has gone, and every actor with it


def _end(verb: str, handle: Handle[Any], grace: float | None) -> Operation[None]:
    peer, process = actor_of(verb, handle).peer, Process.current
    if process is None:
        return Operation(f"al.{verb}()", settled(None))
    links = process.links
    if grace is not None:
        links.to(peer).send(LastCall())
    request = links.to(links.driver).ask(Stop(links.next_id(), peer, grace), _Ending())
    if peer == links.me and grace is not None:
        return Operation("al.stop()", settled(None))  # the stop waits for the call that made it
    return Operation(f"al.{verb}()", request, nothing)
