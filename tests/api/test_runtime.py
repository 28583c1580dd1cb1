"""Starting and ending the runtime, in this process and in users' scripts."""

import asyncio
import os
import signal

import psutil
import pytest

import actorlite as al
from cast import LARGE, Worker
from support import eventually, is_gone, run_script, script


def test_the_runtime_works_with_no_event_loop():
    with al.start():
        actor = al.spawn(Worker).result()
        pid = actor.pid().result()
    assert not psutil.pid_exists(pid)


async def test_a_second_start_joins_and_the_last_to_leave_ends_it():
    async with al.start(transports=["tcp", "shm"]):
        async with al.start(), al.start(transports=" SHM,tcp\n"):
            actor = await al.spawn(Worker)
        with pytest.raises(ValueError, match="already running with transports"):
            al.start(transports=["tcp"])
        with pytest.raises(ValueError, match="already running with store_limit=None"):
            al.start(store_limit=5)
        assert await actor.echo(1) == 1
    with pytest.raises(RuntimeError, match=r"al\.start"):
        al.spawn(Worker)


@pytest.mark.parametrize(
    ("transports", "error", "text"),
    [
        (["cuda-ipc"], ValueError, "mean 'cuda_ipc'"),
        ([], ValueError, "empty"),
        (3, TypeError, "list"),
    ],
)
def test_bad_transports_are_refused(transports, error, text):
    with pytest.raises(error, match=text):
        al.start(transports=transports)


async def test_after_shutdown_everything_ends_in_a_value_or_an_error_and_it_can_start_again(
    tmp_path, caplog
):
    await al.start()
    actor = await al.spawn(Worker)
    plain, stored, own = actor.echo(1), actor.array(), al.put(bytes(2 << 20))
    read = await stored
    running = actor.block(tmp_path / "started")
    actor.echo("dropped, and not worth a log line")
    spawning = al.spawn(Worker, running)
    await eventually((tmp_path / "started").exists)
    await al.shutdown()
    assert psutil.Process().children() == []
    async with al.start():
        assert await plain == 1 and read.sum() == LARGE
        for lost in (stored, own):
            with pytest.raises(al.ObjectLostError):
                await lost
        for dead in (running, spawning, actor.echo(1)):
            with pytest.raises(al.ActorDiedError):
                await dead
        fresh = await al.spawn(Worker)
        with pytest.raises(al.ObjectLostError, match="runtime that has been shut down"):
            fresh.echo(plain)
        await al.stop(actor)
        assert await fresh.echo(2) == 2
    await al.shutdown()
    assert "dropped" not in caplog.text


async def test_shutdown_cancels_calls_and_lets_actors_clean_up(tmp_path):
    class Tidy(Worker):
        async def __aenter__(self):
            self.file = open(tmp_path / "unflushed", "w")  # noqa: SIM115
            self.file.write("kept")

        async def __aexit__(self, *error):
            (tmp_path / "left").touch()

    async with al.start():
        actor = await al.spawn(Tidy)
        running = actor.after("never")
        await actor.pid()
    with pytest.raises(al.ActorDiedError, match="ended with the runtime"):
        await running
    assert (tmp_path / "left").exists() and (tmp_path / "unflushed").read_text() == "kept"


async def test_shutdown_finishes_though_its_wait_is_cancelled():
    await al.start()
    pid = await (await al.spawn(Worker)).pid()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(al.shutdown(), 0)
    await eventually(lambda: not psutil.pid_exists(pid))


async def test_an_actor_joins_the_runtime_but_cannot_end_it(runtime):
    def visit(_):
        with al.start():
            return al.put(1).result()

    actor = await al.spawn(Worker)
    assert await al.call(actor, visit) == 1
    with pytest.raises(RuntimeError, match="for the driver"):
        await al.call(actor, lambda _: al.shutdown())


def test_a_script_needs_no_main_guard_and_is_left_as_it_was(tmp_path):
    for name in ("transports", "worker", "store", "actors", "runtime"):
        (tmp_path / f"{name}.py").write_text(f"NAME = {name!r}")
    out = run_script(
        tmp_path,
        """
        import asyncio, os, signal, sys
        import actorlite as al
        import store, transports, worker

        SCALE = 3
        HEAVY = {"torch", "numpy", "cupy", "nixl", "pynvml"}

        class Actor:
            def look(self):
                return SCALE, store.NAME, transports.NAME, worker.NAME, HEAVY & set(sys.modules)

        def settings():
            return [*map(signal.getsignal, range(1, 32))], type(asyncio.get_event_loop_policy())

        print("once")
        before = settings()
        al.start()  # and never ended: that happens at exit
        actor = al.spawn(Actor).result()
        print(*actor.look().result(), HEAVY & set(sys.modules), settings() == before)
        print(al.call(actor, lambda _: os.getpid()).result())
        """,
    )
    once, looked, pid = out.splitlines()
    assert (once, looked) == ("once", "3 store transports worker set() set() True")
    assert not psutil.pid_exists(int(pid))


def test_classes_and_functions_from_a_script_work_as_they_do_at_home(tmp_path):
    source = """
        import enum, functools, multiprocessing, pickle, xml.dom
        import actorlite as al

        xml.dom.__class__ = type("Lazy", (type(xml),), {})  # as torch.backends.cudnn is
        dom = xml.dom

        class Mode(enum.Enum):
            FAST = 1

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def square(n):
            return n * n

        class Actor:
            @functools.cached_property
            def once(self):
                return [dom.__name__]

            @functools.lru_cache(maxsize=2)
            def cached(self, n):
                return fibonacci(n)

            @functools.singledispatchmethod
            def kind(self, value):
                return "other"

            @kind.register
            def _(self, value: int):
                return "int"

            def checkpoint(self):
                copy = pickle.loads(pickle.dumps(self))
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    return self.once is self.once, copy.once, pool.map(square, [3])

        with al.start():
            actor = al.spawn(Actor).result()
            refs = actor.cached(80), actor.kind(1), actor.kind(Mode.FAST), actor.kind(Mode.FAST)
            print(*(ref.result() for ref in refs), *actor.checkpoint().result())
    """
    assert (
        run_script(tmp_path, source) == "23416728348467685 int other other True ['xml.dom'] [9]\n"
    )


BUSY_DRIVER = """
    import asyncio, ctypes, os, signal, subprocess, time
    import actorlite as al

    signal.signal(signal.SIGINT, signal.default_int_handler)  # `make test &` leaves it ignored

    class Actor:
        def multiply(self):
            self.stored = al.put(bytes(4 << 20))
            options = {}, {"start_new_session": True}, {"env": {}}
            return [os.getpid(), *(subprocess.Popen(["sleep", "600"], **o).pid for o in options)]

        def hold_the_gil(self):
            ctypes.PyDLL(None).sleep(600)

    async def main():
        async with al.start():
            actors = [await al.spawn(Actor), await al.spawn(Actor)]
            pids = [pid for actor in actors for pid in await actor.multiply()]
            stuck = actors[0].hold_the_gil()
            if os.environ["FORK"] and (fork := os.fork()) == 0:
                os.closerange(0, 3)
                time.sleep(600)
            print(*pids, fork if os.environ["FORK"] else 0)
            await stuck

    asyncio.run(main())
"""


@pytest.mark.parametrize(("name", "fork"), [("SIGKILL", ""), ("SIGKILL", "1"), ("SIGTERM", "")])
async def test_a_killed_driver_leaves_nothing(tmp_path, name, fork):
    with script(tmp_path, BUSY_DRIVER, env={**os.environ, "FORK": fork}) as driver:
        *pids, forked = map(int, driver.stdout.readline().split())
        try:
            family = {child.pid for child in psutil.Process(driver.pid).children(recursive=True)}
            assert len(pids) == 8 and family > set(pids)
            driver.send_signal(getattr(signal, name))
            await eventually(lambda: all(map(is_gone, family - {forked})))
        finally:
            if forked:
                os.kill(forked, signal.SIGKILL)


def test_ctrl_c_ends_a_script_with_one_traceback(tmp_path):
    env = {**os.environ, "FORK": ""}
    with script(tmp_path, BUSY_DRIVER, env=env, start_new_session=True) as driver:
        *pids, _ = map(int, driver.stdout.readline().split())
        os.killpg(driver.pid, signal.SIGINT)
        _, err = driver.communicate(timeout=60)
    assert err.count("KeyboardInterrupt\n") == 1 and "(Actor" not in err
    assert pids and all(map(is_gone, pids))


async def test_an_idle_runtime_does_not_wake_up(runtime):
    def wakings():
        total = 0
        for process in processes:
            for thread in process.threads():
                if thread.id != os.getpid():  # that one is this test
                    total += sum(psutil.Process(thread.id).num_ctx_switches())
        return total

    async def is_quiet():
        before = wakings()
        await asyncio.sleep(0.5)
        return wakings() == before

    actor = await al.spawn(Worker)
    processes = [psutil.Process(), psutil.Process(await actor.pid())]
    await eventually(is_quiet)


def test_the_public_names_are_exactly_those_listed():
    assert sorted(name for name in dir(al) if not name.startswith("_")) == sorted(al.__all__)


def test_it_runs_on_a_python_that_was_built_for_an_old_glibc(tmp_path):
    source = """
        import mmap, os
        for name in ("memfd_create", "pidfd_open", "O_PATH", "MADV_HUGEPAGE"):
            vars(os).pop(name, None), vars(mmap).pop(name, None)
        import actorlite as al

        with al.start():
            print(len(al.spawn(list, [bytes(2 << 20)]).result().pop().result()))
    """
    assert run_script(tmp_path, source) == f"{2 << 20}\n"


def test_a_blocked_wait_notices_an_interrupt_that_did_not_wake_its_thread(tmp_path):
    """As when it comes just before the thread falls asleep, which is too rare to provoke."""
    source = """
        import asyncio, signal, threading
        import actorlite as al

        class Stuck:
            async def hang(self):
                await asyncio.Event().wait()

        def interrupt():
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with al.start():
            stuck = al.spawn(Stuck).result().hang()
            for timeout in (None, 1000):
                try:
                    threading.Timer(0.2, interrupt).start()
                    stuck.result(timeout)
                except KeyboardInterrupt:
                    print("interrupted")
    """
    assert run_script(tmp_path, source) == "interrupted\n" * 2
