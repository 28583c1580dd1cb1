"""Several hosts, in network namespaces, with real partitions."""

import contextlib
import os
import re
import shutil
import signal
import sys
import textwrap
from pathlib import Path

import pexpect
import psutil
import pytest

import namespaces
from support import ROOT, eventually

PRELUDE = """
import asyncio, os, subprocess, sys, time, numpy as np, actorlite as al
from cast import LARGE, Worker

def cut(address):
    "Silently drop all that this host and that one send each other."
    rules = f'''table inet cut {{
        chain arriving {{ type filter hook input priority 0; ip saddr {address} drop; }}
    }}'''
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)

def on(host, **options):
    return al.options(host=host, **options).spawn(Worker).result()

def fails(kind, operation):
    try:
        operation.result(timeout=30)
    except kind as error:
        return str(error)
    raise AssertionError("it did not fail")
"""


class Cluster:
    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder

    def script(self, source, name="script.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source))
        return self.folder / name

    def nodes(self, address="10.9.0.1:7000", *arguments):
        return [
            host.actorlite("node", "--join", address, *arguments, STAND_IN_HOST=host.name)
            for host in self.hosts[1:]
        ]

    def drive(self, source):
        return self.hosts[0].start(sys.executable, self.script(source))

    async def is_empty(self):
        await eventually(lambda: not any(host.processes() for host in self.hosts), seconds=5)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    if reason := namespaces.why_not():
        pytest.skip(reason)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests'}", prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))  # shared, so the secret is found there
    with contextlib.ExitStack() as stack:
        yield lambda count: Cluster(stack.enter_context(namespaces.network(count)), tmp_path)


def ends(process, code=0):
    output = process.communicate(timeout=150)[0]
    assert process.returncode == code, output
    return output


def inside(process):
    """The command itself, under nsenter."""
    return psutil.Process(process.pid).children()[0]


async def test_nodes_that_start_first_serve_actors_groups_prints_and_every_route(cluster):
    made = cluster(3)
    nodes = made.nodes()
    output = ends(
        made.drive("""
        with al.start(listen="0.0.0.0:7000", hosts=3) as runtime:
            assert runtime.address == "10.9.0.1:7000"
            assert sorted(host.name for host in al.cluster().result().hosts) == ["h0", "h1", "h2"]
            a, b = on("h1"), on("h2")
            assert a.about("host", "ACTORLITE_TOKEN").result() == ["h1", None]
            al.call(a, lambda _: print("hello from afar")).result()
            ref = a.array(2)
            assert b.total(ref).result() == ref.result().sum() == 2 * LARGE
            read = lambda _, ref, route: al.get(ref, transport=route).result().sum()
            assert al.call(b, read, al.by_ref(ref), "nixl").result() == 2 * LARGE
            assert al.stats(b).result().received == {"tcp": 4 * LARGE, "nixl": 4 * LARGE}
            assert "one host" in fails(al.TransferError, al.get(ref, transport="shm"))
            neighbour = on("h1")
            neighbour.total(ref).result()
            assert al.stats(neighbour).result().received == {"shm": 4 * LARGE}

            pg = al.placement_group([{"cpus": 0.5}] * 3, strategy="strict_spread").result()
            bundles = [pg[2], pg[2], pg[1]]
            group = al.options(placement=bundles).spawn_group(Worker, 3).result()
            master = f"10.9.0.{int(pg[2].host[1]) + 1}"
            assert group.about("host", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR").result() == [
                [pg[2].host, "0", "2", master], [pg[2].host, "1", "2", master],
                [pg[1].host, "0", "1", master],
            ]
            al.stop(a).result()
        """)
    )
    assert re.fullmatch(r"\(Worker pid=\d+\) hello from afar\n", output)
    assert all("Joined as" in ends(node) for node in nodes)
    assert (made.folder / ".actorlite/token").stat().st_mode & 0o777 == 0o600
    await made.is_empty()


async def test_gpus_are_placed_across_hosts_over_ipv6_on_a_chosen_interface(cluster, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests/standins'}", prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,1")
    made = cluster(2)
    (node,) = made.nodes(" [FD09::1]:7000\n", "--name", "far", "--interface", "fd09::2")
    ends(
        made.drive("""
        with al.start(listen="[fd09::1]:7000", hosts=2):
            group = al.options(gpus=1).spawn_group(Worker, 4).result()
            seen = group.about("host", "CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME").result()
            assert seen == [["h0", "5", None], ["h0", "1", None], ["far", "5", "eth0"], ["far", "1", "eth0"]]
            assert group[3].about("gpus").result()[0][0].uuid == "GPU-1a1b-h1"
            assert group[0].total(group[3].array()).result() == LARGE
            assert "the cluster has 4" in fails(al.PlacementError, al.placement_group([{"gpus": 1}] * 5))
        """)
    )
    ends(node)


@pytest.mark.parametrize("how", ["partition", "killed node"])
async def test_a_lost_host_fails_its_calls_loses_its_objects_and_its_actors_move(cluster, how):
    made = cluster(3)
    lost, other = made.nodes()
    driver = made.drive(f"""
        with al.start(listen="10.9.0.1:7000", hosts=3, host_timeout=4):
            blockers = [on(host, cpus=len(os.sched_getaffinity(0))) for host in ("h0", "h2")]
            mover = al.options(cpus=1, max_restarts=1).spawn(Worker, np.ones(LARGE)).result()
            doomed, bystander = on("h1"), blockers[1]
            al.kill(blockers[0]).result()
            assert mover.about("host").result() == ["h1"]
            stored, mine = doomed.array(), al.put(np.ones(LARGE))
            doomed.keep(al.by_ref(mine)).result()
            al.call(doomed, lambda _: subprocess.Popen(["sleep", "99"], start_new_session=True).pid).result()
            waiting = [doomed.hang(), al.call(bystander, lambda _: doomed.hang().result())]
            child = al.call(doomed, lambda _: on("h2")).result()
            del mine
            if {how == "partition"}:
                cut("10.9.0.2")
            print("now")
            input()
            began = time.monotonic()
            for call in waiting:
                fails(al.ActorDiedError, call)
            print("took", time.monotonic() - began)
            fails(al.ObjectLostError, stored)
            assert "on h1) was lost with its host" in al.watch(doomed).result().reason
            assert "had spawned it" in al.watch(child).result().reason
            assert mover.about("host", "restarts").result() == ["h0", 1]
            assert al.call(mover, lambda self: self.total(*self.kept)).result() == LARGE
            al.kill(mover).result()
            assert al.stats().result().objects == 0
            assert [host.name for host in al.cluster().result().hosts] == ["h0", "h2"]
        """)
    assert driver.stdout.readline() == "now\n"
    if how == "killed node":
        inside(lost).kill()
    driver.stdin.write("\n")
    took = float(re.search(r"took (.*)", ends(driver))[1])
    assert took < 8  # twice the promise, which benchmarks/cluster.py measures
    if how == "partition":
        assert "The driver has been lost" in ends(lost, 1)
    ends(other)
    await made.is_empty()


async def test_a_busy_or_stopped_process_is_no_silent_host_and_two_cut_off_actors_do_not_hang(
    cluster,
):
    made = cluster(3)
    nodes = made.nodes()
    ends(
        made.drive("""
        import ctypes

        with al.start(listen="10.9.0.1:7000", hosts=3, host_timeout=3):
            a, b = on("h1"), on("h2")
            stuck = al.call(a, lambda _: ctypes.PyDLL(None).sleep(6))
            flood = [a.echo(bytes(900_000)) for _ in range(40)]  # fills its window
            ctypes.PyDLL(None).sleep(4)
            assert stuck.result() == 0 and all(len(ref.result()) == 900_000 for ref in flood)

            al.call(a, lambda _: b.echo(0).result()).result()
            al.call(b, lambda _: cut("10.9.0.2")).result()
            assert "fallen silent" in fails(al.ActorDiedError, al.call(a, lambda _: b.echo(0).result()))
            fails(al.ActorDiedError, al.call(on("h1"), lambda _: b.echo(0).result()))
            assert a.echo(1).result() == b.echo(1).result() == 1
        """)
    )
    assert all(map(ends, nodes))


async def test_a_client_on_another_host_that_is_cut_off_takes_only_its_own(cluster):
    made = cluster(2)
    client = made.script(
        """
        with al.connect("10.9.0.1:7000"):
            keeper = al.lookup("keeper").result()
            own = al.spawn(Worker).result()
            assert own.total(np.ones(LARGE)).result() == LARGE
            stored = keeper.array()
            al.wait([stored]).result()
            keeper.keep(own).result()
            print(fails(al.ActorDiedError, own.hang()))
        """,
        "client.py",
    )
    client = made.hosts[1].start(sys.executable, client)
    ends(
        made.drive("""
        with al.start(listen="10.9.0.1:7000", host_timeout=3):
            keeper = on("h0", name="keeper")
            while not (kept := al.call(keeper, lambda self: self.kept).result()):
                time.sleep(0.01)
            assert al.stats(keeper).result().objects == 1
            cut("10.9.0.2")
            assert "the client" in al.watch(kept[0]).result(20).reason
            while al.stats(keeper).result().objects:
                time.sleep(0.01)
        """)
    )
    assert "hang() returned" in ends(client)


def torchrun(made, script, *arguments):
    command = [Path(sys.executable).parent / "torchrun", f"--nnodes={len(made.hosts)}"]
    command += ["--master-addr=10.9.0.1", "--master-port=29500"]
    return [
        host.start(*command, f"--node-rank={n}", "-m", "actorlite", "run", script, *arguments)
        for n, host in enumerate(made.hosts)
    ]


async def test_under_the_real_torchrun_the_ppo_example_learns_across_two_hosts(cluster):
    made = cluster(2)
    first, second = torchrun(made, ROOT / "docs/examples/ppo_cartpole.py", "--seed", "1")
    output = ends(first)
    assert "Learned:" in output and re.search(r"learner +tcp [\d,]+\n", output)
    ends(second)
    await made.is_empty()


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize("where", ["one host", "two hosts"])
async def test_under_the_real_mpirun_the_script_runs_once_and_sees_every_task(cluster, where):
    made = cluster(2)
    script = made.script("""
        with al.start():
            names = [host.name for host in al.cluster().result().hosts]
            print("hosts:", *(on(name).echo(name).result() for name in names), flush=True)
        sys.exit(7)
    """)
    options = ["--allow-run-as-root", "-n", "2", "--bind-to", "none", "--oversubscribe"]
    if where == "two hosts":  # mpirun reaches the other by this, in place of ssh
        shell = made.folder / "shell"
        shell.write_text(f'#!/bin/sh\nshift; echo "$*" >{made.folder}/line\n')
        shell.chmod(0o700)
        os.mkfifo(made.folder / "line")
        made.hosts[1].start("sh", made.folder / "line")
        options += ["--host", "10.9.0.1,10.9.0.2", "--mca", "plm_rsh_agent", shell]
    task = sys.executable, "-m", "actorlite", "run", script
    output = ends(made.hosts[0].start("mpirun", *options, *task), 7)
    second = "h1" if where == "two hosts" else "h0-2"
    assert re.findall("hosts: .*", output) == [f"hosts: h0 {second}"]
    assert ("Start one task on each host" in output) == (where == "one host")
    await made.is_empty()


async def test_under_a_launcher_doctor_tries_each_pair_of_hosts(cluster):
    made = cluster(2)
    env = {"SKYPILOT_NODE_IPS": "10.9.0.1\n10.9.0.2", "CUDA_VISIBLE_DEVICES": ""}
    first, second = (
        host.actorlite("doctor", SKYPILOT_NODE_RANK=str(n), **env)
        for n, host in enumerate(made.hosts)
    )
    said = first.communicate()[0]
    assert re.findall(r"(h\d to h\d) +tcp +ok .* GB/s", said) == ["h0 to h1", "h1 to h0"], said
    assert "FAILED" not in said and "This machine" not in ends(second, first.returncode)
    await made.is_empty()


def launch(made, source, *arguments):
    """As an indexed Kubernetes Job would."""
    script, size = made.script(source), str(len(made.hosts))
    options = ["--hosts", size, "--address", "10.9.0.1", "--interface", "ETH0", "--timeout=2"]
    return [
        host.actorlite("run", *options, script, *arguments, JOB_COMPLETION_INDEX=str(n))
        for n, host in enumerate(made.hosts)
    ]


TWICE = """
for _ in range(2):
    with al.start():
        assert on("h1").echo(sys.argv[1:]).result() == ["--hosts", "a b"]
time.sleep(2.5)  # longer than the other host would wait for a door that is shut
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (TWICE, 7),
        ("", 0),
        ("al.start().result(); on('h1'); os.kill(os.getpid(), 9)", 128 + 9),
    ],
    ids=["two runtimes", "no runtime", "crash"],
)
async def test_every_task_of_run_returns_the_scripts_exit_code(cluster, source, code):
    made = cluster(2)
    for task in launch(made, source, "--hosts", "a b"):
        ends(task, code)
    await made.is_empty()


async def test_sigterm_from_the_launcher_ends_everything(cluster):
    made = cluster(2)
    tasks = launch(
        made,
        """
        with al.start():
            calls = [on(host).hang() for host in ("h0", "h1")]
            print("ready")
            time.sleep(99)
        """,
    )
    assert tasks[0].stdout.readline() == "ready\n"
    for process in [inside(task) for task in tasks]:
        process.terminate()
    assert not any("Traceback" in ends(task, 128 + signal.SIGTERM) for task in tasks)
    await made.is_empty()


async def test_calls_to_a_restartable_actor_over_a_lost_link_fail_in_time(cluster):
    made = cluster(3)
    nodes = made.nodes()
    ends(
        made.drive("""
        with al.start(listen="10.9.0.1:7000", hosts=3, host_timeout=3):
            a, b = on("h1"), on("h2", max_restarts=-1)
            al.call(a, lambda _: b.echo(0).result()).result()
            al.call(b, lambda _: cut("10.9.0.2")).result()
            for _ in range(3):
                began = time.monotonic()
                fails(al.ActorDiedError, al.call(a, lambda _: b.echo(0).result()))
                assert time.monotonic() - began < 5  # the promise, and room for a busy machine
            assert b.about("restarts").result() == [0]
        """)
    )
    assert all(map(ends, nodes))


async def test_sigterm_to_every_process_of_a_job_lets_the_script_drain_on_every_host(cluster):
    made = cluster(2)
    tasks = launch(
        made,
        """
        import signal

        class Closing(Worker):
            def __enter__(self): pass
            def __exit__(self, *error): print("closed")
            def slow(self):
                time.sleep(1)
                return "finished"

        told = []  # an Event's set() would deadlock if the signal came inside its wait()
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        with al.start():
            actors = al.Group([al.options(host=h).spawn(Closing).result() for h in ("h0", "h1")])
            running = actors.slow()
            print("ready", flush=True)
            while not told:
                time.sleep(0.1)
            print(*running.result(), *actors.echo("saved").result())
            al.stop(actors).result()
        """,
    )
    assert tasks[0].stdout.readline() == "ready\n"
    for root in [inside(task) for task in tasks]:
        for process in [root, *root.children(recursive=True)]:
            process.terminate()
    said = ends(tasks[0])
    assert "finished finished saved saved" in said and said.count("closed") == 2
    assert "Traceback" not in ends(tasks[1], 128 + signal.SIGTERM)
    await made.is_empty()


async def test_a_breakpoint_on_one_host_is_reached_from_another_with_no_new_port(cluster):
    made = cluster(3)
    nodes = made.nodes()
    driver = made.drive(
        """
        def look(self):
            secret = 41
            breakpoint()
            return secret

        def ports(self):
            return subprocess.check_output(["ss", "-Hltn"])

        with al.start(listen="10.9.0.1:7000", hosts=3):
            actor, neighbour = on("h1"), on("h1")
            before, ref = al.call(neighbour, ports).result(), al.call(actor, look)
            while not os.path.exists(os.path.expanduser("~/attached")):
                time.sleep(0.01)
            print(al.call(neighbour, ports).result() == before, flush=True)
            print(ref.result())
        """
    )
    hint = next(line for line in driver.stdout if "Attach with" in line)
    command = [*made.hosts[2].prefix(), sys.executable, "-m", *hint.split("with: ")[1].split()]
    with pexpect.spawn(command[0], command[1:], encoding="utf-8") as child:
        child.expect_exact("(Pdb) ")
        (made.folder / "attached").touch()
        assert driver.stdout.readline() == "True\n"
        child.sendline("secret += 1")
        child.sendline("c")
        child.expect(pexpect.EOF)
    assert ends(driver) == "42\n"
    for node in nodes:
        ends(node)


async def test_readers_on_one_host_fetch_the_same_weights_once(cluster):
    made = cluster(2)
    nodes = made.nodes()
    ends(
        made.drive("""
        import psutil
        SHAPE, HALF = (1024, 1024), 2 << 20

        def whole():
            return np.arange(1 << 20, dtype="f4").reshape(SHAPE)

        def publish(self, channel, n, readers):
            rank = al.context().rank
            rows = al.Shard(whole()[512 * rank :][:512] + n, shape=SHAPE, offset=(512 * rank, 0))
            return channel.publish({"w": rows}, ranks=2, readers=readers).result()

        def pull(self, channel, n, column=0):
            mine = np.zeros((1024, 512), "f8")
            target = {"w": al.Shard(mine, shape=SHAPE, offset=(0, column))}
            channel.pull(target, version=n, cast=True).result()
            assert (mine == whole()[:, column:][:, :512] + n).all()

        def stream(self, channel, n):
            assert (dict(channel.stream(version=n))["w"] == whole() + n).all()

        def halves_sent(*turns, readers=None):
            "Publish, and have each list of readers read, one list after the other."
            global n
            n, before = n + 1, psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
            publishing = al.call(trainers, publish, channel, n, readers)
            for turn in turns:
                if callable(turn):
                    turn()
                    continue
                al.gather([al.call(actor, read, channel, n, *more) for actor, read, *more in turn]).result()
            publishing.result()
            return round((psutil.net_io_counters(pernic=True)["eth0"].bytes_sent - before) / HALF, 1)

        def two_parts_ahead():
            "Start a's pull, which goes on until both buckets of each rank wait for the others."
            enough = al.stats(a).result().received["tcp"] + HALF // 4
            al.call(a, pull, channel, n)
            while al.stats(a).result().received["tcp"] < enough:
                pass

        def stores_nothing(actor):
            deadline = time.monotonic() + 20
            while al.stats(actor).result().objects:
                assert time.monotonic() < deadline

        with al.start(listen="0.0.0.0:7000", hosts=2):
            channel, n = al.WeightChannel(bucket_bytes=1 << 18), 0
            trainers = al.options(host="h0").spawn_group(Worker, 2).result()
            a, b, c = far = al.options(host="h1").spawn_group(Worker, 3).result()
            assert halves_sent([(a, pull)]) == halves_sent([(a, pull)]) == 1
            stores_nothing(a)  # it has been alone, so it keeps no relay
            assert al.stats(a).result().received == {"tcp": 2 * HALF}
            together = [(each, pull) for each in far]
            halves_sent(together)
            assert halves_sent(together) == halves_sent(*([one] for one in together)) == 1
            assert halves_sent(two_parts_ahead, together[1:], readers=3) == 1
            assert halves_sent(together, readers=3) == 1
            list(map(stores_nothing, far))
            assert halves_sent([(a, pull), (b, pull), (c, pull, 512)]) == 2
            assert halves_sent([(a, stream)], [(b, stream), (c, stream)]) == 2
            assert halves_sent([(a, stream), (b, stream)], readers=2) == 2
            assert halves_sent([(a, pull)], lambda: al.trim(a).result(), [(b, pull)]) == 2
            assert halves_sent([(a, pull)], lambda: al.kill(a).result(), [(b, pull)]) == 2
            halves_sent([(b, pull)])
            channel.close().result()
            stores_nothing(b)
        """)
    )
    ends(*nodes)


async def test_tasks_use_every_host_and_prefer_that_of_their_large_arguments(cluster):
    made = cluster(2)
    made.nodes()
    ends(
        made.drive("""
        def where(*_, seconds=0):
            time.sleep(seconds)
            return al.context().host

        with al.start(listen="0.0.0.0:7000", hosts=2):
            far = on("h1").array(2)
            al.wait([far]).result()
            assert al.submit(where).result() == "h0" and al.submit(where, far).result() == "h1"
            doubled = al.options(host="h1").submit(lambda array: 2 * array, far)
            assert doubled.result().sum() == 4 * LARGE
            whole = al.options(cpus=len(os.sched_getaffinity(0)))
            refs = [whole.submit(where, seconds=0.5) for _ in range(10)]
            assert set(al.gather(refs).result()) == {"h0", "h1"}
        """)
    )
