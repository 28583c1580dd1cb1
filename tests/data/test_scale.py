"""Large values and long runs take memory in proportion. Each runs in a fresh script."""

import psutil
import pytest

from support import run_script

PRELUDE = """
    import asyncio, gc, zlib
    import actorlite as al

    def peak(_=None):
        with open('/proc/self/status') as status:
            return int(status.read().split('VmHWM:')[1].split()[0]) * 1024

    class Actor:
        def echo(self, value):
            return value

        async def after_all(self, value):
            await vars(self).setdefault("event", asyncio.Event()).wait()
            return value

        async def release(self):
            self.event.set()
"""


@pytest.mark.skipif(psutil.virtual_memory().available < 14e9, reason="needs 14 GB of free memory")
@pytest.mark.parametrize("route", ["shm", "tcp"])
def test_a_3_gb_bytes_value(tmp_path, route):
    source = f"""
    def make(_):
        data = bytes(range(250)) * 12_000_000
        return zlib.crc32(data), data

    with al.start(transports=[{route!r}]):
        actor = al.spawn(Actor).result()
        checksum, data = al.call(actor, make).result()
        print(type(data) is bytes, zlib.crc32(data) == checksum, len(data))
        print(peak(), al.call(actor, peak).result())
    """
    checks, peaks = run_script(tmp_path, PRELUDE + source).splitlines()
    assert checks == "True True 3000000000"
    reader, producer = map(int, peaks.split())
    # The value, the store's copy (mapped by a shm reader too), and where the read lands.
    assert producer < 2.1 * 3e9 and reader < 3.1 * 3e9


def test_200_000_calls_in_flight(tmp_path):
    source = """
    async def main():
        async with al.start():
            actor = await al.spawn(Actor)
            before = peak(), await al.call(actor, peak)
            refs = [actor.after_all(n) for n in range(200_000)]
            await actor.release()
            print([await ref for ref in refs] == list(range(200_000)))
            print(peak() - before[0], await al.call(actor, peak) - before[1])

    asyncio.run(main())
    """
    right, growth = run_script(tmp_path, PRELUDE + source).splitlines()
    assert right == "True"
    assert all(int(nbytes) < 200_000 * 4096 for nbytes in growth.split())


def test_a_wait_loop_with_a_short_timeout_takes_flat_memory(tmp_path):
    source = """
    async def poll(_, refs):
        gc.disable()
        for turn in range(100_000):
            if turn == 10_000:
                before = peak()
            assert await al.wait(refs, timeout=1e-5) == ([], refs)
            if turn % 20 == 0:
                al.wait(refs), al.get(refs[0])  # never waited for
        return peak() - before

    async def main():
        async with al.start():
            actor, other = await al.spawn(Actor), await al.spawn(Actor)
            refs = [actor.after_all(1), actor.after_all(2)]
            print(*await asyncio.gather(poll(None, refs), al.call(other, poll, refs)))

    asyncio.run(main())
    """
    assert all(int(nbytes) < 2 << 20 for nbytes in run_script(tmp_path, PRELUDE + source).split())
