"""The floors: each workload with no framework, behind the systems' interface.

Calls are a bare msgspec echo between two processes. As in actorlite, each side reads on an I/O
thread, runs the "user code" on an asyncio loop in the main thread, and writes directly.

Tensors are the two copies that value semantics need (the snapshot, and the reader's own), into
warm memory, in one process and with no message at all. The whole job is its code in one process.
"""

import asyncio
import contextlib
import itertools
import socket
import subprocess
import sys
import threading

import msgspec

from actors import Consumer, Producer
from systems import Base

SIZE = 19  # every message is padded to this, so that there is no framing to pay for
encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


def pack(number, value):
    return encode((number, value)).ljust(SIZE, b"\xc0")


def read_forever(sock, loop, on_messages):
    data = b""
    while more := sock.recv(1 << 18):
        data += more
        whole = len(data) - len(data) % SIZE
        messages = [decode(data[at : at + SIZE].rstrip(b"\xc0")) for at in range(0, whole, SIZE)]
        data = data[whole:]
        loop.call_soon_threadsafe(on_messages, messages)


class Calls(Base):
    @contextlib.asynccontextmanager
    async def running(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
            with subprocess.Popen([sys.executable, "-m", __name__, port]):
                self.sock = listener.accept()[0]
                self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.loop = asyncio.get_running_loop()
                self.numbers, self.waiting, self.unsent = itertools.count(1000), {}, []
                arguments = self.sock, self.loop, self.resolve
                threading.Thread(target=read_forever, args=arguments, daemon=True).start()
                try:
                    yield
                finally:
                    self.sock.shutdown(socket.SHUT_RDWR)

    async def spawn(self, cls):
        return None

    async def first_replies(self, cls, values):
        """Interpreters that import what such a worker needs, and exit."""
        command = [sys.executable, "-c", "import asyncio, cloudpickle, msgspec, uvloop"]
        for process in [subprocess.Popen(command) for _ in values]:
            process.wait()
        return values

    def method(self, actor, name):
        return self.call

    def call(self, value):
        number = next(self.numbers)
        future = self.waiting[number] = self.loop.create_future()
        self.unsent.append(pack(number, value + 0.5))  # a float never ends in the padding byte
        return future

    def resolve(self, messages):
        for number, value in messages:
            self.waiting.pop(number).set_result(int(value))

    async def get(self, future):
        self.sock.sendall(self.unsent.pop())
        return await future

    async def get_all(self, futures):
        self.sock.sendall(b"".join(self.unsent))
        self.unsent.clear()
        return [await future for future in futures]


class Copies(Base):
    def running(self):
        return contextlib.nullcontext()

    async def spawn(self, cls, *args, gpus=0):
        return cls(*args)

    def method(self, actor, name, returns_tensor=False):
        return getattr(actor, name)

    async def pair(self, shape, live):
        producer, consumer, rest = await self.spawn_pair(Producer, Consumer, shape)
        snapshots = [] if live else [[tensor.clone() for tensor in producer.tensors]]

        async def hand_over(stamp):
            for sources, targets in itertools.pairwise(
                [producer.make(stamp), *snapshots, consumer.targets]
            ):
                for source, target in zip(sources, targets, strict=True):
                    target.copy_(source)
            return consumer.total(consumer.targets)

        return hand_over, rest

    async def get(self, value):
        return value


def serve(port):
    import uvloop

    sock = socket.create_connection(("127.0.0.1", port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    loop = uvloop.new_event_loop()

    def answer(messages):
        sock.sendall(b"".join(pack(*message) for message in messages))

    def read():
        read_forever(sock, loop, answer)
        loop.call_soon_threadsafe(loop.stop)

    threading.Thread(target=read).start()
    loop.run_forever()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
