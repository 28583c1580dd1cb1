"""Nodes and clients on loopback: secrets, versions, addresses."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap

import httpx
import pytest

import actorlite as al
from actorlite._cluster import joining
from actorlite._cluster.node import launchers
from actorlite._rpc import addresses
from cast import Worker
from support import ROOT, eventually, freeze, is_gone, run_script, script


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    for name in ("ACTORLITE_TOKEN", "ACTORLITE_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)


@contextlib.contextmanager
def command(*arguments, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-m", *arguments], env=os.environ | env, **pipes) as it:
        try:
            yield it
        finally:
            it.kill()


def outcome(*arguments, **env):
    with command("actorlite", *arguments, **env) as process:
        output = process.communicate(timeout=30)[0]
    return process.returncode, output


async def has_hosts(count):
    async def check():
        hosts = (await al.cluster()).hosts
        return len(hosts) == count and [host.name for host in hosts]

    return await eventually(check)


@pytest.fixture
def unused_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


async def test_a_late_node_with_the_secret_in_a_file_joins_and_leaves_on_sigterm(
    tmp_path, monkeypatch
):
    (tmp_path / "mounted").write_bytes(b"\xef\xbb\xbfa shared secret\r\n")
    with monkeypatch.context() as patch:
        patch.setenv("ACTORLITE_TOKEN", " a shared secret\n")
        runtime = al.start(listen="LocalHost:0")
    async with runtime:
        join, name = ("actorlite", "node", "--join", runtime.address), socket.gethostname()
        with command(*join, ACTORLITE_TOKEN_FILE=f"{tmp_path}/mounted\n") as node:
            assert await has_hosts(2) == [name, f"{name}-2"]
            actor = await al.options(host=f"{name}-2").spawn(Worker)
            pid = await actor.pid()
            code, said = outcome(*join[1:], "--name", name.upper())
            assert code == 1 and "is there already" in said
            node.terminate()
            assert node.wait() == 143 and is_gone(pid)
        assert "lost with its host" in (await al.watch(actor)).reason and await has_hosts(1)
    assert not (tmp_path / ".actorlite").exists()


async def test_an_actor_that_is_always_restarted_comes_back_with_its_host(caplog):
    async with al.start(listen="127.0.0.1:0", host_timeout=3) as runtime:
        join = "actorlite", "node", "--join", runtime.address, "--name", "away"
        with command(*join):
            await has_hosts(2)
            always, stopped, once = [
                await al.options(host="away", max_restarts=n).spawn(Worker) for n in (-1, -1, 1)
            ]
        assert "cannot be restarted" in (await al.watch(once)).reason
        await eventually(lambda: caplog.text.count("waits for a host") == 2)
        await al.stop(stopped)
        with pytest.raises(al.ActorDiedError, match=r"waits for a host to join.*'away'"):
            await always.echo(1)
        with command(*join):
            await has_hosts(2)
            assert await always.about("host", "restarts") == ["away", 1]


async def test_another_secret_is_refused_by_name(caplog):
    async with al.start(listen="127.0.0.1:0") as runtime:
        code, said = outcome("node", "--join", runtime.address, ACTORLITE_TOKEN="a guess")
        assert code == 1 and "has another secret" in said and "a guess" not in said + caplog.text
        assert "wrong secret" in caplog.text and await has_hosts(1)


@pytest.mark.parametrize(("name", "value"), [("RELEASE", "9.9.9"), ("python", "3.99.0")])
async def test_another_version_is_refused_naming_both(tmp_path, name, value):
    async with al.start(listen="127.0.0.1:0") as runtime:
        source = f"""
            import platform, actorlite as al
            from actorlite._cluster import joining

            joining.{name} = {value!r}
            if {name == "python"}:
                platform.python_version = lambda: {value!r}
            try:
                al.connect({runtime.address!r}).result()
            except ConnectionError as error:
                print(error)
        """
        said = run_script(tmp_path, source)
    assert value in said and f"driver has actorlite {joining.RELEASE} on Python 3." in said


def test_there_is_no_mode_without_a_secret(tmp_path, monkeypatch, unused_address):
    code, said = outcome("node", "--join", unused_address, "--timeout", "0.2")
    assert code == 1 and "there is no secret here" in said.splitlines()[-1]
    for name, value, text in [("TOKEN", " \n", "is empty"), ("TOKEN_FILE", "/no/file", "be read")]:
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=text):
            patch.setenv(f"ACTORLITE_{name}", value)
            al.start(listen="127.0.0.1:0")
    with al.start(listen="127.0.0.1:0"):
        (tmp_path / ".actorlite/token").chmod(0o640)
    with pytest.raises(ValueError, match="not yours alone"):
        al.start(listen="127.0.0.1:0")


async def test_waiting_for_hosts_or_for_a_driver_has_an_end(unused_address, monkeypatch):
    monkeypatch.setenv("ACTORLITE_TOKEN", "secret")
    with pytest.raises(TimeoutError, match=r"only 1 of 2 hosts.*actorlite node --join 127"):
        await al.start(listen="127.0.0.1:0", hosts=2, join_timeout=0.05)
    with (
        pytest.raises(TimeoutError, match="Connection refused"),
        al.connect(unused_address, timeout=0.1),
    ):
        pass
    with pytest.raises(OSError, match=f"Cannot listen on {unused_address}: Address already in use"):
        al.start(listen=unused_address)
    with pytest.raises(ValueError, match="need listen="):
        al.start(hosts=2)
    with pytest.raises(ValueError, match=r"no interface 'eth99'.*lo \(127"):
        al.start(listen="127.0.0.1:0", interface="eth99")


@pytest.mark.parametrize("how", ["leaves", "is killed"])
async def test_a_client_takes_only_its_own_actors_groups_and_refs(tmp_path, runtime, how):
    async with al.start() as joined:
        ours = await al.options(name="ours").spawn(Worker)
        source = f"""
            import actorlite as al
            from cast import Worker

            with al.connect({joined.address!r}), al.start(), al.connect({joined.address!r}):
                ours, pg = al.lookup("ours").result(), al.placement_group([dict(cpus=1)]).result()
                own = al.options(placement=pg).spawn(Worker).result()
                shared = al.options(name="shared").get_or_spawn(Worker).result()
                held = ours.array()
                print(own.total(held).result(), ours.keep(own).result(), flush=True)
                input()
        """
        with script(tmp_path, source, stdin=subprocess.PIPE) as client:
            assert client.stdout.readline() == "262144.0 None\n", client.stderr.read()
            (own,) = await al.call(ours, lambda self: self.kept)
            pid = await own.pid()
            if how == "leaves":
                assert client.communicate("\n") == ("", "") and is_gone(pid)
        await al.watch(own)
        assert await (await al.lookup("shared")).echo(1) == await ours.echo(1) == 1
        await al.placement_group([{"cpus": len(os.sched_getaffinity(0))}])


async def test_a_clients_calls_fail_when_the_runtime_ends(tmp_path):
    async with al.start() as runtime:
        source = f"""
            import actorlite as al
            from cast import Worker

            with al.connect({runtime.address!r}):
                actor = al.spawn(Worker).result()
                print(flush=True)
                for call in (actor.hang, lambda: al.spawn(Worker), lambda: actor.echo(1)):
                    try:
                        call().result()
                    except al.ActorDiedError:
                        print("failed")
        """
        with script(tmp_path, source) as client:
            client.stdout.readline()
            await al.shutdown()
            assert client.communicate(timeout=20) == ("failed\n" * 3, "")


async def test_uvicorn_workers_share_one_named_actor(tmp_path, runtime):
    app = """
        import contextlib, os, actorlite as al
        from fastapi import FastAPI
        from cast import Worker

        @contextlib.asynccontextmanager
        async def lifespan(app):
            async with al.connect(os.environ["RUNTIME"]):
                app.state.actor = await al.options(name="shared").get_or_spawn(Worker)
                await app.state.actor.note(os.getpid())
                yield

        app = FastAPI(lifespan=lifespan)

        @app.get("/")
        async def workers():
            return await app.state.actor.notes()
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(app))
    arguments = "uvicorn", "app:app", f"--app-dir={tmp_path}", "--port=0", "--workers=3"
    with al.start() as joined, command(*arguments, RUNTIME=joined.address) as server:
        try:
            url = re.search(r"running on (\S+)", server.stdout.readline())[1]
            for _ in range(3):
                assert any("startup complete" in line for line in server.stdout)
            transport = httpx.HTTPTransport(retries=5)  # they listen just after saying that
            with httpx.Client(transport=transport, trust_env=False) as client:
                assert len(set(client.get(url).json())) == 3
        finally:
            server.terminate()
        assert "Traceback" not in server.communicate()[0]
    assert len(await (await al.lookup("shared")).notes()) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Node-1.example:7000\n", ("node-1.example", 7000)),
        ("tcp://10.0.0.1:1/", ("10.0.0.1", 1)),
        ("[FD00::1]:7000", ("fd00::1", 7000)),
        (":7000", ("", 7000)),
        *((bad, None) for bad in ("node1", "fd00::1:7000", "a:99999", "a b:1", "a:²", "a" * 10**6)),
    ],
    ids=range(10),
)
def test_addresses_are_taken_as_people_write_them(text, expected):
    if expected is None:
        with pytest.raises(ValueError, match="must be host:port"):
            addresses.split("listen", text)
    else:
        assert addresses.split("listen", text) == expected


@pytest.mark.parametrize(
    ("hostlist", "first"),
    [
        ("gpu[03-05,9],cpu1", "gpu03"),
        ("a,b[1-2]", "a"),
        (" rack[1-2]-n[007,009].ib\n", "rack1-n007.ib"),
        ("node-1", "node-1"),
    ],
)
def test_slurms_host_lists(hostlist, first):
    assert launchers.first_of_hostlist(hostlist) == first


SLURM = {
    "SLURM_PROCID": "1",
    "SLURM_NTASKS": "4",
    "SLURM_JOB_ID": "10",
    "SLURM_JOB_NODELIST": "n[1-4]",
}
STEP = {**SLURM, "SLURM_STEP_ID": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "n[3-4]"}
TORCHRUN = {"RANK": " 2\n", "WORLD_SIZE": "3", "MASTER_ADDR": "fd00::1", "MASTER_PORT": "29500"}
PYTORCHJOB = {**TORCHRUN, "WORLD_SIZE": "24", "PET_NNODES": "3", "PET_NPROC_PER_NODE": "8"}
TRAINJOB = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "t-node-0-0.t"}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
    "OMPI_MCA_orte_hnp_uri": "7.0;tcp://10.0.0.5,172.17.0.1:50221",
    "OMPI_MCA_orte_local_daemon_uri": "7.1;tcp://10.0.0.6:40000",
}
LWS = {"LWS_LEADER_ADDRESS": "vllm-0.vllm.default", "LWS_GROUP_SIZE": "4"}
SKYPILOT = {"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "10.0.0.7\n10.0.0.8\n"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        (SLURM, None),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, None),
        (STEP, (1, 2, ("n3", 20072))),
        ({**STEP, **TORCHRUN}, (2, 3, ("fd00::1", 29501))),
        ({**TORCHRUN, "ACTORLITE_ADDRESS": "head:5"}, (2, 3, ("head", 5))),
        (
            {"JOB_COMPLETION_INDEX": "1", "ACTORLITE_HOSTS": "2"},
            (1, 2, ("job-0.sub.ns.svc", 29411)),
        ),
        (PYTORCHJOB, (2, 3, ("fd00::1", 29501))),
        (
            {**PYTORCHJOB, "RANK": "8", "LOCAL_RANK": "0"}
            | {"GROUP_RANK": "1", "GROUP_WORLD_SIZE": "3"},
            (1, 3, ("fd00::1", 29501)),
        ),
        ({**TRAINJOB, "JOB_COMPLETION_INDEX": "1"}, (1, 2, ("t-node-0-0.t", 29411))),
        ({"PET_NNODES": "1"}, None),
        ({**STEP, "PET_NNODES": "2"}, (1, 2, ("n3", 20072))),
        ({**STEP, "PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}, (3, 4, ("n3", 20072))),
        ({"PET_NNODES": "1:4"}, "through torchrun"),
        (MPIRUN, (1, 2, ("10.0.0.5", 20000))),
        ({**STEP, "SLURM_PROCID": "0", **MPIRUN}, (1, 2, ("10.0.0.5", 20000))),
        ({**MPIRUN, "OMPI_COMM_WORLD_RANK": "0"}, "Pass --address"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MASTER_ADDR": "a"}, (1, 2, ("a", 29411))),
        ({**LWS, "LWS_WORKER_INDEX": "3"}, (3, 4, ("vllm-0.vllm.default", 29411))),
        (LWS, "does not set LWS_WORKER_INDEX"),
        (SKYPILOT, (1, 2, ("10.0.0.7", 29411))),
        ({**SKYPILOT, "SKYPILOT_NODE_RANK": "0", "SKYPILOT_NUM_NODES": "1"}, None),
        ({"JOB_COMPLETION_INDEX": "1"}, "Pass --hosts"),
        ({**TORCHRUN, "RANK": "3"}, "only 3 hosts"),
        ({**TORCHRUN, "RANK": "one"}, "RANK must be a whole number"),
        ({**TORCHRUN, "MASTER_ADDR": ""}, "Pass --address"),
        ({**STEP, "SLURM_STEP_NODELIST": "n[3"}, "cannot be read"),
        ({"ACTORLITE_HOSTS": "2"}, "no launcher"),
    ],
)
def test_a_tasks_place_is_read_from_its_launcher(env, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            launchers.find(env, "job-1.sub.ns.svc")
    else:
        assert launchers.find(env, "job-1.sub.ns.svc") == expected


@pytest.mark.parametrize("by", ["its coordinator", "the index of its job"])
def test_of_a_jobsets_pods_only_one_is_first(by):
    found = []
    for job, pod in itertools.product(range(3), range(2)):
        env = {"JOB_COMPLETION_INDEX": str(pod)}
        if by == "its coordinator":
            env["ACTORLITE_ADDRESS"] = "Set-w-0-0.set"
        else:
            env["JOB_INDEX"] = str(job)
        found.append(launchers.find(env, f"set-w-{job}-{pod}.set.ns.svc", hosts=6))
    assert [bool(task.rank) for task in found] == [False] + [True] * 5
    assert all(task.first[0].lower().startswith("set-w-0-0.set") for task in found)


def test_of_the_tasks_that_kubeflow_starts_in_a_pod_only_one_does_anything(tmp_path):
    (tmp_path / "job.py").write_text("print('ran')")
    env = {"PET_NNODES": "1", "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "WORLD_SIZE": "2"}
    ends = [outcome("run", tmp_path / "job.py", RANK=n, LOCAL_RANK=n, **env) for n in "01"]
    assert ends == [(0, "ran\n"), (0, "")]


def test_the_first_host_waits_for_the_others_as_long_as_run_was_told_to(tmp_path):
    (tmp_path / "job.py").write_text(
        "import actorlite as al, os\n"
        "try: al.start().result()\n"
        "except TimeoutError as error: print(error, flush=True); os.kill(os.getppid(), 15); input()"
    )
    env = {"SKYPILOT_NODE_RANK": "0", "SKYPILOT_NUM_NODES": "2", "ACTORLITE_ADDRESS": "127.0.0.1:0"}
    said = outcome("run", "--timeout", "0.3", tmp_path / "job.py", **env)[1]
    assert "After 0.3 s only 1 of 2 hosts" in said


def test_alone_run_just_runs_the_script_and_mistakes_take_one_line(tmp_path):
    (tmp_path / "a script.py").write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(5)")
    assert outcome("run", tmp_path / "a script.py", "--", "--h", "a b") == (
        5,
        "__main__ ['--', '--h', 'a b']\n",
    )
    for mistake in (["run", "missing.py"], ["node", "--join", "nowhere"], ["node"], []):
        code, said = outcome(*mistake)
        assert (code, said.count("\n")) == (2, 1), said


async def test_a_rank_whose_bundle_is_lost_ends_and_does_not_wait_for_its_siblings():
    async with al.start(listen="127.0.0.1:0") as runtime:
        with command("actorlite", "node", "--join", runtime.address) as node:
            await has_hosts(2)
            pg = await al.placement_group([{"cpus": 1}] * 2, strategy="strict_spread")
            group = await al.options(cpus=1, placement=pg, max_restarts=1).spawn_group(Worker, 2)
            node.terminate()
            assert "cannot be restarted" in (await al.watch(group)).reason
            node.wait()


def test_a_client_whose_driver_has_gone_can_connect_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("ACTORLITE_TOKEN", "secret")
    source, address = (
        "import actorlite as al; print(al.start(listen=%r).address); input()",
        "127.0.0.1:0",
    )
    for _ in range(2):
        with script(tmp_path, source % address, stdin=subprocess.PIPE) as driver:
            address = driver.stdout.readline().strip()
            al.connect(address).result()
            hanging = al.spawn(Worker).result().hang()
        with pytest.raises(al.ActorDiedError):
            hanging.result()
    al.shutdown().result()


async def test_a_stopped_node_does_not_hang_the_shutdown():
    async with al.start(listen="127.0.0.1:0", host_timeout=3) as runtime:
        with command("actorlite", "node", "--join", runtime.address, "--name", "far") as node:
            await has_hosts(2)
            pid = await (await al.options(host="far").spawn(Worker)).pid()
            await freeze(node.pid)
            await al.shutdown()
            node.send_signal(signal.SIGCONT)
            assert node.wait() == 1 and is_gone(pid)
