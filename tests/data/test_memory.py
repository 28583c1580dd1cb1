"""When memory is reused, and when it goes back to the system."""

import os
import random

import numpy as np
import psutil
import pytest

import actorlite as al
from actorlite_transports.memory.arena import Arena
from actorlite_transports.memory.host import SharedSlab
from cast import LARGE, Worker
from support import run_script, script, stores

MIB = 1 << 20


async def test_a_view_stays_as_it_was_after_its_client_has_disconnected(tmp_path):
    source = """
        import sys, actorlite as al

        with al.connect(input()):
            view = al.get(al.lookup("maker").result().array(1), view=True).result()
        print("left")
        input()
        print(view.min(), view.max())
    """
    async with al.start() as runtime:
        maker = await al.options(name="maker").spawn(Worker)
        with script(tmp_path, source, stdin=-1) as client:
            print(runtime.address, file=client.stdin, flush=True)
            assert client.stdout.readline() == "left\n"
            await stores(maker, 0)
            later = [maker.array(2) for _ in range(4)]
            await al.wait(later, count=4)
            del later
            await stores(maker, 0), await al.trim(maker)
            assert client.communicate("\n", timeout=30)[0] == "1.0 1.0\n"
        assert (await al.stats(maker)).reserved_bytes == 0


@pytest.mark.parametrize("make", ["maker.array", "lambda n: al.put(np.full(1 << 18, n))"])
def test_a_forked_childs_view_stays_as_it_was_after_the_parent_has_dropped_it(tmp_path, make):
    source = f"""
        import os, warnings, numpy as np, actorlite as al

        class Maker:
            def array(self, n):
                return np.full(1 << 18, n)

        warnings.simplefilter("ignore", DeprecationWarning)  # of fork() with threads
        with al.start():
            maker, (wait, go) = al.spawn(Maker).result(), os.pipe()
            make = {make}
            view = al.get(make(1), view=True).result()
            if not (child := os.fork()):
                os.read(wait, 1)
                os._exit(int(view.min() + view.max()))
            del view
            while al.stats(maker).result().objects or al.stats().result().objects:
                pass
            later = [make(7) for _ in range(4)]
            al.wait(later, count=4).result()
            del later
            al.trim().result(), al.trim(maker).result()
            os.write(go, b".")
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_script(tmp_path, source) == "2\n"


def anonymous_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def shared_bytes(pid):
    """Count the pages that the kernel holds for a process's slabs."""
    paths = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    return sum(512 * os.stat(p).st_blocks for p in paths if "memfd:actorlite" in os.readlink(p))


@pytest.mark.parametrize("survivors", ["one after a giant", "every tenth", "at random"])
async def test_after_trim_small_survivors_keep_only_their_own_pages(runtime, survivors):
    actor = await al.spawn(Worker)
    pid, before, choose = await actor.pid(), anonymous_bytes(), random.Random(0)
    if survivors == "one after a giant":
        await actor.array(0, 300 * LARGE)
        await stores(actor, 0)
        sizes = [LARGE // 16]
    else:
        sizes = [choose.choice([LARGE // 16, LARGE, 3 * LARGE]) for _ in range(300)]
    refs = [actor.array(n, size) for n, size in enumerate(sizes)]
    made = [(n, ref, await ref) for n, ref in enumerate(refs)]
    kept = choose.sample(made, 20) if survivors == "at random" else made[::10]
    del made, refs
    await stores(actor, len(kept))
    await al.trim(), await al.trim(actor)
    most = 1.5 * sum(array.nbytes for _, _, array in kept) + 64 * MIB
    assert shared_bytes(pid) <= (await al.stats(actor)).reserved_bytes <= most
    assert anonymous_bytes() - before <= most
    for n, ref, array in kept:
        assert (array == n).all() and np.array_equal(await ref, array)


@pytest.mark.parametrize("size", [8 * MIB, 65 * MIB, 250 * MIB])
def test_a_store_of_200_gib_takes_few_descriptors(size):
    class Untouched(SharedSlab):
        def commit(self, offset, nbytes):
            """Leave the pages out, since no test machine has that many."""

    arena, before = Arena(Untouched), len(os.listdir("/proc/self/fd"))
    blocks = [arena.allocate(size) for _ in range((200 << 30) // size)]
    assert len(os.listdir("/proc/self/fd")) - before == len({b.region for b in blocks}) < 512
