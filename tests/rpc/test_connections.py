"""Strangers and broken peers at a real runtime's own loopback ports."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import struct

import psutil
import pytest

import actorlite as al
from actorlite._calls.process import Process
from actorlite._rpc import connections, handshake
from actorlite._rpc.frames import MAX_FRAME, ProtocolError, frame
from actorlite._rpc.handshake import Purpose
from actorlite._rpc.messages import Call, Payload, Target
from actorlite._rpc.peers import runtime_of
from cast import Worker, workers
from support import eventually, freeze

pytestmark = pytest.mark.usefixtures("runtime")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


class Visit:
    """A connection to the driver or to an actor, and what that process logs."""

    def __init__(self, peer, logs, trap):
        self.peer, self.logs = peer, logs
        self.secret = Process.current.links.listener._secret
        self.name = f"{runtime_of(peer)}-999@127.0.0.1:1"
        self.call = frame(Call(1, "f", Payload(pickle.dumps(Trap(trap))), Target.FUNCTION))
        self.sock = self.connect()

    def connect(self):
        sock = socket.create_connection(("127.0.0.1", int(self.peer.rpartition(":")[2])))
        sock.setblocking(False)
        return sock

    async def greet(self, secret=None, peer=None):
        await handshake.dial(
            self.sock, secret or self.secret, self.name, peer or self.peer, Purpose.MESSAGES
        )

    async def is_closed_for(self, reason, sending=b""):
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(self.sock, sending)
            while await loop.sock_recv(self.sock, 1000):
                pass
        await eventually(lambda: reason in self.logs())


@pytest.fixture(params=["driver", "actor"])
async def visit(request, runtime, caplog, capsys, tmp_path):
    actor, printed = await al.spawn(Worker), []

    def logs():
        printed.append(capsys.readouterr().err)
        return caplog.text if request.param == "driver" else "".join(printed)

    peer = Process.current.links.me if request.param == "driver" else actor._actorlite.peer
    in_flight = actor.after("end", 5)
    visit = Visit(peer, logs, tmp_path / "unpickled")
    with visit.sock:
        yield visit
    await actor.open("end")
    assert await in_flight == 5
    assert await (await al.spawn(Worker)).echo(actor.echo(1)) == 1
    assert not (tmp_path / "unpickled").exists()


async def test_a_wrong_secret_is_turned_away(visit):
    with pytest.raises(ConnectionResetError):
        await visit.greet(secret=b"guess")
    await visit.is_closed_for("wrong secret", sending=visit.call)


async def test_a_proof_meant_for_another_process_is_turned_away(visit):
    with pytest.raises(ConnectionResetError):
        await visit.greet(peer=visit.name)
    await visit.is_closed_for("another process")


async def test_another_protocol_version_is_turned_away(visit):
    greeting = handshake.MAGIC + struct.pack("<H", 999) + bytes(32) + b"9.9".ljust(16, b"\0")
    await visit.is_closed_for("protocol version 999 (actorlite 9.9)", sending=greeting + visit.call)


@pytest.mark.parametrize(
    "garbage", [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 100_000, None], ids=range(3)
)
async def test_garbage_or_a_frame_without_a_handshake_is_turned_away(visit, garbage):
    await visit.is_closed_for("does not speak actorlite", sending=garbage or visit.call)


async def test_a_frame_over_the_limit_ends_the_connection(visit):
    await visit.greet()
    await visit.is_closed_for("over the limit", struct.pack("<I", MAX_FRAME + 1) + visit.call)


async def test_garbage_after_the_handshake_ends_the_connection(visit):
    await visit.greet()
    await visit.is_closed_for("no valid message", b"\x03\0\0\0abc" + visit.call)


@pytest.mark.parametrize("visit", ["driver"], indirect=True)
async def test_silence_is_turned_away_in_bounded_time(visit, monkeypatch):
    monkeypatch.setattr(handshake, "TIME_LIMIT", 0.05)
    visit.sock.close()
    with visit.connect() as visit.sock:
        await visit.is_closed_for("did not finish the handshake")
    monkeypatch.setattr(handshake, "TIME_LIMIT", 10)


async def test_idle_strangers_lock_nobody_out(visit):
    with contextlib.ExitStack() as stack:
        for _ in range(connections.MOST_HANDSHAKES + 10):
            stack.enter_context(visit.connect())
        await visit.is_closed_for("await their handshake")
        assert await (await al.spawn(Worker)).echo(al.put(3)) == 3


async def test_a_dialer_checks_the_acceptor_too():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.sendall(handshake._greeting() + bytes(32))
        with pytest.raises(ProtocolError, match="wrong secret"):
            await handshake.dial(ours, b"secret", "me", "peer", Purpose.MESSAGES)


async def test_the_secret_is_in_no_command_line_or_environment_and_ports_are_loopback():
    secret = Process.current.links.listener._secret
    process = psutil.Process(await (await al.spawn(Worker)).pid())
    for name in ("cmdline", "environ"):
        with open(f"/proc/{process.pid}/{name}", "rb") as file:
            text = file.read()
        assert secret not in text and secret.hex().encode() not in text
    listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert [c.laddr.ip for c in listening] == ["127.0.0.1"]


async def test_actors_that_dial_each_other_at_once_keep_their_calls_in_order():
    async def flood(self, other):
        await asyncio.gather(*(other.note(n) for n in range(500)))

    a, b = await workers(2)
    pids = await a.pid(), await b.pid()
    for pid in pids:
        await freeze(pid)
    floods = al.call(a, flood, b), al.call(b, flood, a)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    await asyncio.gather(*floods)
    assert await a.notes() == await b.notes() == list(range(500))


async def test_a_stopped_process_is_not_taken_for_dead_and_loses_no_call():
    actor = await al.spawn(Worker)
    pid = await actor.pid()
    await freeze(pid)
    refs = [actor.echo(bytes([n]) * 500_000) for n in range(50)]  # more than the kernel buffers
    assert (await al.wait(refs, timeout=0.6))[0] == []
    os.kill(pid, signal.SIGCONT)
    assert [set(await ref) for ref in refs] == [{n} for n in range(50)]
