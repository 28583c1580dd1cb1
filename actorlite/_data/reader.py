"""Turns refs into values: it waits for the outcome, has the tensors transferred, and unpickles."""

import concurrent.futures
import pickle
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar, cast

from actorlite._core import timeline
from actorlite._core.future import Future, rely_on_io_thread, this_thread
from actorlite._core.lock import holds_state_lock
from actorlite._core.operation import Checkpoint, Operation, Steps, stopping
from actorlite._core.threads import ThreadPool
from actorlite._core.tracebacks import without_frames
from actorlite._data import direct, eager
from actorlite._data.destinations import Devices
from actorlite._data.direct import How
from actorlite._data.eager import EagerRead
from actorlite._data.engine import TransferEngine
from actorlite._data.transfer import CANCELLED, Source, Transfer
from actorlite._data.value_destinations import ReadOptions, ValueInPlace, ValueTensors
from actorlite._errors import ActorliteError, SerializationError
from actorlite._refs.ref import Packed, Ref, ResultSlot
from actorlite._refs.replies import Replies
from actorlite._refs.table import RefTable
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.liveness import LivenessCheck
from actorlite._rpc.messages import RefId
from actorlite._serialize import exceptions
from actorlite._serialize.pickling import PICKLE, Sideband
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams, current_streams
from actorlite_transports.memory import cuda

T = TypeVar("T")

_Name = tuple[RefId, tuple[Any, ...]]  # of a ref, with the keys of its item
_PARKED_SECONDS = 1.0  # at least
_NEXT_BUFFER = pickle.NEXT_BUFFER[0]


class Reader:
    """Resolves every ref of one process. It is safe on any thread."""

    def __init__(
        self,
        links: LinkTable,
        engine: TransferEngine,
        liveness: LivenessCheck,
        gpus: tuple[str, ...],
    ) -> None:
        self.links = links
        self.engine = engine
        self.liveness = liveness
        self.devices = Devices(gpus)
        self.table = RefTable(self, links)
        self.self_waits = self.table.self_waits
        self.replies = Replies(links, self.table)
        self._parked: dict[_Name, tuple[Read[Any], object]] = {}  # whoever pops one has it
        self._callbacks = ThreadPool("future")  # for users' code, so not one of the engine's

    @staticmethod
    def of(ref: Ref[Any]) -> "Reader":
        """Return the reader of the runtime that `ref` belongs to, which may have ended."""
        return cast(Reader, ref._resolver)

    def cancel(self, ref: Ref[Any]) -> Future[Any]:
        return self.table.cancel(ref._id, ref._slot)

    def resolve(self, ref: Ref[T]) -> Steps[T]:
        """Wait for a ref's value, as `await ref` and `ref.result()` do."""
        slot, streams = ref._slot, None
        if not slot.done and ref._id[1] > 0:  # a call may take any time; a put is left to `Read`
            streams = current_streams()
            if not slot.requested or self.table.forked:
                self.table.request(ref)
            traced = timeline.on and timeline.now()
            try:
                yield self.replies.wait(slot, (ref,))
            finally:
                if traced:
                    timeline.add("wait", slot.call or "a ref", traced)
        value: T
        packed = slot.value if slot.done and slot.error is None and not ref._keys else None
        if packed is not None and packed.stored is None:
            if packed.lists_refs:
                return cast(T, (yield from self._resolve_each(packed.refs)))
            value = self.unpack(packed)
            return value
        streams = current_streams() if streams is None else streams
        is_new = packed is not None and (ref._id, ()) not in self._parked
        if packed and is_new and (sideband := self.copy_now(packed, streams)):
            value = self.unpack(packed, sideband)
            return value
        read = self.resume(ref, streams)
        try:
            return (yield from read._steps())
        except BaseException:
            self.park(ref, read)
            raise

    def _resolve_each(self, refs: Sequence[Ref[Any]]) -> Steps[list[Any]]:
        values = []
        for ref in refs:
            values.append((yield from self.resolve(ref)))
        return values

    def future_of(self, ref: Ref[T]) -> concurrent.futures.Future[T]:
        def settle() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(read.result())
                except Exception as error:
                    future.set_exception(without_frames(error))

        future, read = concurrent.futures.Future[T](), self.read(ref)
        read.landed.subscribe(partial(self._callbacks.submit, settle))
        self.self_waits.lend_cpus_until(read.landed)
        return future

    def copy_now(self, packed: Packed, streams: Streams, how: How = How.COPY) -> Sideband | None:
        """Read a value's stored tensors on this thread, for `unpack`, if that is quick."""
        read = None if self.table.forked else direct.plan(self.engine, packed, self.devices, how)
        is_idle = how is not How.COPY and len(self.self_waits.calls) == 1  # it has no other call
        found = None if read is None else direct.run(read, streams, is_idle)
        return None if found is None else Sideband(packed.refs, found)

    def is_quick(self, slot: ResultSlot) -> bool:
        """Return whether a finished argument's stored tensors can be read with no transfer."""
        if (packed := slot.value) is None or slot.error is not None:
            return False
        return direct.plan(self.engine, packed, self.devices, How.COPY_OR_MAP) is not None

    def read(self, ref: Ref[T], options: ReadOptions | None = None) -> "Read[T]":
        read = self._make_read(ref, options or ReadOptions(current_streams(), self.devices))
        read.start()
        return read

    def read_all(self, wanted: Sequence[tuple[Ref[Any], bool]]) -> list["Read[Any]"]:
        """Read each (ref, view). Reads of one ref start together, so as to share a fetch."""
        options = ReadOptions(current_streams(), self.devices)
        reads = [self._make_read(ref, options._replace(view=view)) for ref, view in wanted]
        if len({ref._id for ref, _ in wanted}) == len(wanted):
            _start_all(reads)
        else:
            self.links.io.call(_start_all, reads)
        return reads

    def resume(self, ref: Ref[T], streams: Streams) -> "Read[T]":
        """Return the plain read that a wait has just given up on, or else a new one."""
        read, _ = self._parked.pop((ref._id, ref._keys), (None, None))
        if read is not None:
            read.attach(ref)
            if read.options.streams == streams and not read.failed:
                return read
        return self.read(ref, ReadOptions(streams, self.devices))

    def park(self, ref: Ref[Any], read: "Read[Any]") -> None:
        """Keep a read for the next wait, or a loop that polls would restart its transfer for ever.

        It is kept for twice the time since the last poll, and no longer than the ref is.
        """
        if read.failed:
            return
        slot, now, io = ref._slot, time.monotonic(), self.links.io
        gap, slot.polled = now - (slot.polled or now), now
        if slot.done:
            name = ref._id, ref._keys
            token = weakref.ref(ref._whole, partial(self._unpark, name))
            io.call(io.loop.call_later, max(_PARKED_SECONDS, 2 * gap), self._unpark, name, token)
            read.detach()
            self._parked[name] = read, token

    def unpack(self, packed: Packed, sideband: Sideband | None = None) -> Any:
        try:
            if sideband is None:
                if packed.pickle[2] != _NEXT_BUFFER:  # it has no preamble, being only scalars
                    return pickle.loads(packed.pickle)
                sideband = Sideband(packed.refs)
            value = sideband.load(packed.pickle)
        except Exception as error:
            raise SerializationError(
                f"A value cannot be rebuilt in this process: {type(error).__name__}: {error}. "
                "Its classes, and the modules that they use, must be importable here too. If one "
                "of them is in the script, move it to a module."
            ) from error
        self.engine.inline_bytes += sideband.inline_bytes
        return value

    def close(self) -> None:
        self._parked.clear()
        self._callbacks.close()

    def _make_read(self, ref: Ref[T], options: ReadOptions) -> "Read[T]":
        self.table.request(ref)
        if not ref._slot.done:
            rely_on_io_thread()  # the read goes on in the background
        return Read(self, ref, options._replace(keys=ref._keys) if ref._keys else options)

    def _unpark(self, name: _Name, token: object) -> None:
        if self._parked.get(name, (None, None))[1] is token:
            self._parked.pop(name, None)


def _start_all(reads: list["Read[Any]"]) -> None:
    for read in reads:
        read.start()


class _Delivery:
    """Starts a read's transfers once the ref has its outcome. It does not keep the `Read` alive.

    A value whose pickle is stored takes two transfers for `into=`, or if only a part is wanted:
    first the pickle, which says which tensors are wanted, and then those.
    """

    def __init__(self, reader: Reader, ref: Ref[Any], options: ReadOptions) -> None:
        self.landed: Future[ValueTensors | ValueInPlace | None] = Future()
        self.has_held_the_loop = False  # with an eager read, until the first wait
        self._finished: Future[None] = Future()
        self._reader = reader
        self._ref: Ref[Any] | None = ref  # keeps the object stored until it has been read
        self._options = options
        self._transfer: Transfer | EagerRead | None = None
        self._cancelled = False

    def start(self) -> None:
        assert self._ref is not None
        reader, slot, (owner, number) = self._reader, self._ref._slot, self._ref._id
        if not slot.done and number < 0:  # a put: its owner has the value, and only has to say so
            reader.liveness.watch(reader.links.to(owner), self.landed, self._give_up)
        if slot.done:  # only an actor has calls, and Ctrl-C does not reach its threads
            is_actor = bool(reader.self_waits.calls) and this_thread.may_block
            self._on_outcome(is_eager=is_actor and not holds_state_lock())
        else:
            slot.subscribe(self._on_outcome)

    def cancel(self) -> Future[None]:
        """Stop it. The future is settled once nothing more will be written."""
        self._cancelled = True
        self._give_up(CANCELLED)
        if (transfer := self._transfer) is not None:
            transfer.cancel()
        return self._finished

    def _give_up(self, error: BaseException) -> None:
        if (ref := self._ref) is not None and ref._slot.unsubscribe(self._on_outcome):
            self._ref = None
            self.landed.fail(error)
            self._finished.settle(None)

    def _on_outcome(self, is_eager: bool = False) -> None:
        assert self._ref is not None
        slot, options = self._ref._slot, self._options
        if slot.error is not None:  # the choices were about the value, not about an exception
            options = self._options = ReadOptions(options.streams, self._reader.devices)
        if slot.value is None or (slot.value.stored is None and options.into is None):
            self._ref = None
            self.landed.settle(None)
            self._finished.settle(None)
        else:
            self._transfer_for(slot.value, None, is_eager and bool(slot.value.pickle))

    def _transfer_for(self, packed: Packed, pickle: Any, is_eager: bool = False) -> None:
        engine, options, me = self._reader.engine, self._options, self._reader.links.me
        source = Source(packed.stored or (me, 0), packed.descriptor, options.forced, self._ref)
        if packed.stored is None:  # all of its tensors are inline
            source = source._replace(descriptor=engine.nothing, vouched=True)
        is_last = not options.chooses or bool(packed.pickle) or pickle is not None
        destination: ValueTensors | ValueInPlace
        if is_last and options.into is not None:
            destination = ValueInPlace(packed, options, pickle, engine.count)
        else:
            destination = ValueTensors(
                packed, options, source.stored[0] == me, engine.arena, pickle
            )
        is_idle = len(self._reader.self_waits.calls) == 1
        if is_eager and (read := eager.start(engine, source, destination, is_idle)):
            self._transfer, self.has_held_the_loop = read, True
            read.landed.subscribe(partial(self._on_landed, read, destination, None))
            return
        transfer = engine.create(source, destination)
        transfer.landed.subscribe(
            partial(self._on_landed, transfer, destination, None if is_last else packed)
        )
        self._transfer = transfer
        if self._cancelled:
            transfer.cancel()
        engine.start(transfer)

    def _on_landed(
        self,
        transfer: Transfer | EagerRead,
        destination: ValueTensors | ValueInPlace,
        more: Packed | None,
    ) -> None:
        if (error := transfer.landed.error) is None and more is not None:
            assert isinstance(destination, ValueTensors)
            self._transfer_for(more, destination.landed()[PICKLE])
            return
        self._ref = self._transfer = None
        transfer.finished.subscribe(partial(self._finished.settle, None))
        if error is None:
            self.landed.settle(destination)
        else:
            self.landed.fail(error)


class Read(Operation[T]):
    """Gives one reader's copy of a ref's value, and works in the background until it is dropped."""

    def __init__(self, reader: Reader, ref: Ref[T], options: ReadOptions) -> None:
        delivery = _Delivery(reader, ref, options)
        super().__init__(ref, delivery.landed)
        self.landed = delivery.landed
        self.options = options
        self._reader = reader
        self._ref = ref
        self._value: list[T] = []
        self._delivery = delivery

    def start(self) -> None:
        try:
            self._delivery.start()
        except BaseException:
            self._reader.links.io.call(self._delivery.cancel)
            raise

    def __del__(self) -> None:
        if hasattr(self, "_delivery") and not self.landed.done:
            self._delivery.cancel()

    def detach(self) -> None:
        """Drop the ref, so that a paused read does not keep the object alive once it has landed."""
        self._what = "a ref"
        del self._ref

    def attach(self, ref: Ref[T]) -> None:
        self._what = self._ref = ref

    @property
    def failed(self) -> bool:
        return self._ref._slot.error is not None or self.landed.error is not None

    def _steps(self) -> Steps[T]:
        if self.options.into is None:
            yield from self._wait()
        else:
            yield from stopping(f"Reading {self._ref!r}", self._wait(), self._delivery.cancel)
        slot = self._ref._slot
        if slot.error is not None:
            slot.mark_seen()
            raise exceptions.revive(slot.error, self._rebuild_exception())
        if not self._value:
            self._value.append(self._rebuild())
        return self._value[0]

    def _wait(self) -> Steps[None]:
        if self._delivery.has_held_the_loop:
            self._delivery.has_held_the_loop = False
            yield Checkpoint()  # or a loop of such reads would keep out the actor's other calls
            if self.landed.done:
                return
        with timeline.waiting(self._ref._slot.call or "a ref", self.landed):
            yield self._reader.replies.sleep(self.landed, (self._ref,))

    def _rebuild(self) -> Any:
        cuda.select_home()  # a helper may have been the first to use the GPU
        if isinstance(destination := self.landed.result(), ValueInPlace):
            destination.match.set_the_rest(self.options.streams)
            return self.options.into
        return self.options.choose(self._unpack())

    def _rebuild_exception(self) -> object:
        try:
            return self._ref._slot.value and self._unpack()
        except ActorliteError:
            return None

    def _unpack(self) -> Any:
        packed, destination = self._ref._slot.value, self.landed.result()
        assert packed is not None
        stored = destination.landed() if isinstance(destination, ValueTensors) else {}
        place = None if self.options.devices.asked is None else self._place
        return self._reader.unpack(packed, Sideband(packed.refs, stored, place))

    def _place(self, inline: Buffer) -> Any:
        gpu = self.options.devices.gpu_for(inline.layout, same_process=False)
        return tensors.place(inline, gpu, self.options.streams)
