"""`actorlite status`, `stack` and `doctor`, as a user runs them."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import actorlite as al
from actorlite._cli import doctor, main, probes, status
from cast import LARGE, Worker
from support import ROOT, eventually, freeze, has_noted, offline, run_script

ODD = 'a"b/c\nd \x1b[31m[bold]<i>%s{0} 日本'
SHOWN = ODD.replace("\n", "\\n").replace("\x1b", "\\x1b")
COMMAND = [sys.executable, "-m", "actorlite"]


def run(*arguments, **options):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **options)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture
def cli(runtime):
    with al.start() as joined:
        return lambda *arguments, **options: run(*arguments, "--address", joined.address, **options)


def census(cli, *arguments):
    code, out, err = cli("status", "--json", *arguments)
    assert (code, err) == (0, "")
    found = json.loads(out)
    return found, {each["name"]: each for each in found["processes"]}


async def test_status_says_what_made_each_object_and_who_holds_it(cli):
    def view(self, ref):
        self.keep(al.get(ref, view=True).result())

    maker, keeper = await al.options(name=ODD).spawn(Worker), await al.spawn(Worker)
    await keeper.keep([maker.array(size=5 * LARGE)])
    mine = maker.array(size=4 * LARGE)
    await al.call(keeper, view, al.by_ref(maker.array(size=3 * LARGE)))
    theirs = await al.call(maker, lambda self: al.put(self.array(size=2 * LARGE)))
    shared = al.put(np.ones(LARGE, np.float32))
    await keeper.keep([shared])

    found, processes = census(cli)
    names = {each["peer"]: name for name, each in processes.items()}
    listed = [
        (
            each["bytes"] >> 20,
            names[each["stored_in"]],
            re.sub(r"/.*/|:\d+$", "", each["origin"]),
            sorted(names[peer] for peer in each["holders"]),
            [names[peer] for peer in each["readers"]],
        )
        for each in found["largest_objects"]
    ]
    assert listed == [
        (5, ODD, f"return from {ODD}.array()", ["Worker"], []),
        (4, ODD, f"return from {ODD}.array()", ["driver"], []),
        (3, ODD, f"return from {ODD}.array()", [], ["Worker"]),
        (2, ODD, "al.put() at test_commands.py", ["driver"], []),
        (1, "driver", "al.put() at test_commands.py", ["Worker", "driver"], []),
    ]
    assert processes[ODD]["load"]["stored_bytes"] == 14 << 20
    assert processes["Worker"]["load"]["received_bytes"] == {"shm": 3 << 20}
    assert len(census(cli, "--objects=2")[0]["largest_objects"]) == 2
    out = cli("status")[1]
    assert re.search(rf"5.0 MiB +cpu +{re.escape(SHOWN)} \(\d+\) .* Worker \(\d+\) ", out)
    assert "\x1b" not in out and "Traffic: 3.0 MiB by shm" in out
    screen = status.fit(out, 60, 22)
    assert len(screen) < 22 and max(map(len, screen)) <= 60 and screen[0].startswith("Runtime")
    assert "5.0 MiB" in screen[screen.index("Largest objects") + 2]
    assert cli("status", env={**os.environ, "PYTHONIOENCODING": "ascii"})[0] == 0
    del mine, theirs, shared
    await al.kill(keeper)


async def test_status_shows_queues_bundles_waits_and_silent_actors(nvml, cli):
    group = await al.placement_group([{"gpus": 1}, {"gpus": 7}])
    options = al.options(placement=group[0], gpus=0.25, max_concurrency=2)
    busy, frozen = await options.spawn(Worker), await al.options(name="frozen").spawn(Worker)
    with pytest.raises(KeyError):
        await busy.fail(KeyError())
    calls, waiting = [busy.hang() for _ in range(5)], al.options(gpus=1).spawn(Worker)
    await has_noted(busy, "hang began")
    await freeze(pid := await frozen.pid())
    try:
        found, processes = census(cli, "--timeout=1")
        out, silence = (
            cli("status", "--timeout=1")[1],
            cli("stack", "frozen", "--timeout=0.5", "--force"),
        )
    finally:
        os.kill(pid, signal.SIGCONT)
    load = processes["Worker"]["load"]
    assert [load[f"calls_{state}"] for state in ("queued", "running", "failed")] == [3, 2, 1]
    assert processes["driver"]["load"]["calls_outgoing"] == 5
    assert (processes["frozen"]["state"], processes["frozen"]["pid"]) == ("silent", pid)
    assert [(b["gpus"][0], b["free_gpus"]) for b in found["bundles"]] == [(0, 0.75), (1, 7)]
    assert re.search(r"Worker +\d+ +up +0 \(0.25\) +0.0 +3 +2 ", out)
    assert re.search(r"0 of 8\n", out) and "Worker waits for gpus=1" in out
    assert silence[0] == 1 and "It is stopped" in silence[2]
    await al.cancel(calls)
    await group.remove()
    await waiting


async def test_a_screen_that_is_too_small_keeps_the_busiest_actors(cli):
    *_, busy = [await al.options(name=f"w{n}", max_concurrency=1).spawn(Worker) for n in range(4)]
    with busy.hang(), busy.hang(), al.start() as joined:
        await has_noted(busy, "hang began")
        screen, terminal = os.openpty()
        command = [*COMMAND, "status", "--watch", "--address", joined.address]
        env = {**os.environ, "LINES": "10", "COLUMNS": "80"}
        with subprocess.Popen(command, stdout=terminal, env=env) as watching, open(screen) as lines:
            os.close(terminal)
            try:
                next(line for line in lines if "QUEUED" in line)
                first, _, rest = next(lines), next(lines), next(lines)
            finally:
                watching.kill()
    assert re.match(r" +w3 +\d+ +up +1 +1 ", first) and "3 more rows" in rest


async def test_stack_finds_a_blocked_thread_a_waiting_task_and_a_held_gil(cli, tmp_path):
    def hold_the_gil(_):
        import ctypes

        (tmp_path / "held").touch()
        while True:
            ctypes.PyDLL(None).sleep(100)

    group, odd = await al.spawn_group(Worker, 2), await al.options(name=ODD).spawn(Worker)
    await al.spawn(Worker)  # its name is its class, which still means them all
    calls = [group[0].hang(), group[0].hang(), group[1].block(tmp_path / "began"), group[1].pid()]
    calls.append(al.call(odd, hold_the_gil))
    await eventually(lambda: (tmp_path / "began").exists() and (tmp_path / "held").exists())
    code, out, _ = cli("stack", " worker[0]\n", "--timeout=1")
    assert code == 0 and "Running: hang() x 2\nQueued: no call" in out
    assert re.search(r"Task for hang\(\), and 1 more.*cast.py.* in hang\n", out, re.DOTALL)
    code, out, err = cli("stack", "Worker", "--timeout=1")
    assert (code, out.count("== ")) == (1, 3) and err.endswith("add --force.\n")
    code, out, _ = cli("stack", "Worker", "--timeout=1", "--force")
    assert code == 0 and out.count("== ") == 4
    assert re.search(r"Queued: pid\(\)\n\nThread MainThread.*in block\n", out, re.DOTALL)
    assert re.search(rf"{re.escape(SHOWN)} .* main thread\n.* in hold_the_gil", out, re.DOTALL)
    await al.kill(odd)
    code, out, err = cli("stack", "Wroker[1]")
    assert (code, out) == (1, "") and err.endswith("Did you mean 'Worker[1]'?\n")
    await al.kill(group)
    await asyncio.gather(*calls, return_exceptions=True)


async def test_stack_runs_none_of_the_users_code(cli):
    async def wait_oddly(self):
        class Odd:
            def __await__(self):
                return self

            def __iter__(self):
                return self

            def __next__(self):
                return next(future)

            def __getattr__(_, name):
                self.log.append(name)
                raise AttributeError(name)

        future = asyncio.Future().__await__()
        self.log.append("began")
        await Odd()

    actor = await al.spawn(Worker)
    with al.call(actor, wait_oddly):
        await has_noted(actor, "began")
        assert "in wait_oddly" in cli("stack", "Worker")[1]
        assert await actor.notes() == ["began"]


def test_status_finds_the_one_local_runtime_and_watches_it_to_its_end(tmp_path):
    source = """
        import json, os, subprocess, sys, actorlite as al

        def status(*arguments):
            command = [sys.executable, "-m", "actorlite", "status", *arguments]
            env = {**os.environ, "ACTORLITE_TOKEN": "meant for another"}
            return subprocess.Popen(command, env=env, stdout=-1, stderr=-1, text=True)

        def show(process):
            print(process.communicate()[1].strip(), process.returncode)

        show(status())
        with al.start():
            other = "import actorlite; actorlite.start(); print(flush=True); input()"
            with subprocess.Popen([sys.executable, "-c", other], stdin=-1, stdout=-1) as second:
                second.stdout.readline()
                show(status())
                second.communicate(b"\\n")
            watching = status("--watch", "--json", "--every=0.05")
            print(len(json.loads(watching.stdout.readline())["processes"]))
            al.options(name="late").spawn(dict).result()
            next(line for line in watching.stdout if '"late"' in line)
        show(watching)
    """
    none, two, count, ended = run_script(tmp_path, source, prefix=offline()).splitlines()
    assert none.startswith("actorlite: You have no runtime") and none.endswith(" 1")
    assert re.fullmatch(r"actorlite: You have 2 runtimes.*--address.*script.py.* 2", two)
    assert (count, ended) == ("1", "The runtime has ended. 0")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["status", "--objects=1001"], "from 0 to 1,000"),
        (["status", "--every=0"], "at least 0.05"),
        (["status", "--timeout=nan"], "finite"),
        (["status", "--address=nowhere"], "must be host:port"),
        (["stack"], "required: ACTOR"),
        (["stack", " "], "1 to 256 characters"),
        (["doctor", "now"], "unrecognized"),
        (["status", "--jsno\n"], "--jsno\\n. See actorlite status --help"),
        (["run", str(ROOT / "docs")], "There is no script"),
    ],
)
def test_a_mistake_gets_one_line(arguments, complaint):
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n")) == (main.MISUSED, "", 1) and complaint in err


def test_doctor_lists_gpus_by_both_indices_and_tries_each_route():
    env = {"PYTHONPATH": str(ROOT / "tests/standins"), "CUDA_VISIBLE_DEVICES": "6,2"}
    listing = doctor_with(
        env, "from actorlite._cli import doctor as d; print(d._gpus(d.gpus.discover()))"
    )
    assert re.findall(r"^ +(\w+) +(\d) +GPU-\S+ +(\d) ", listing, re.MULTILINE)[:3] == [
        ("0", "6", "1"),
        ("1", "2", "0"),
        ("hidden", "0", "0"),
    ]
    broken = {"CUDA_VISIBLE_DEVICES": "", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "none0"}
    code, out, _ = run("doctor", env={**os.environ, **broken})
    assert code == 1 and re.search(r"nixl +host +FAILED .*NIXL cannot start", out)
    assert re.search(r"shm +host .* GB/s.*\n +tcp +host .* GB/s", out)
    assert re.search(r"cuda_ipc +GPU +unavailable +there is no GPU", out)


def doctor_with(env, code):
    return subprocess.check_output(
        [sys.executable, "-c", code], env={**os.environ, **env}, text=True
    )


@pytest.mark.parametrize(("speed", "code"), [(0.4e9, 1), (900e9, 0)])
def test_doctor_flags_a_route_that_is_far_too_slow(monkeypatch, capsys, speed, code):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(probes, "probe", lambda *_: probes.Speeds(speed, copy=1400e9))
    assert doctor.examine(as_json=False) == code
    assert ("nixl      host  TOO SLOW" in capsys.readouterr().out) == bool(code)


def test_doctor_tries_each_pair_of_gpus_and_finds_the_one_that_spoils_bytes(eight_cudas):
    code = """if True:
        from actorlite._cli import doctor, main, probes
        probes.ON_GPU, doctor._trials, doctor.SLOWEST_BETWEEN_GPUS = 1 << 20, list, 0
        probes.runtime.start.__kwdefaults__["transports"] = ["cuda_ipc", "shm"]
        print(main.main(["doctor", "--json"]))
    """
    env = {"CUDA_VISIBLE_DEVICES": "2,3,4", "STAND_IN_FAULTY": "3>2"}
    text, code = doctor_with(env, code).rsplit(maxsplit=1)
    report = json.loads(text)
    found = {each["source"][-1] + each["target"][-1]: each for each in report["pairs"]}
    assert {pair: (each["route"], each["verdict"]) for pair, each in found.items()} == {
        "23": ("cuda_ipc", "ok"),
        "32": ("", "FAILED"),
        **dict.fromkeys(["24", "42", "34", "43"], ("shm", "indirect")),
    }
    assert "not those that were sent" in found["32"]["remark"]
    assert (code, report["problems"], [gpu["index"] for gpu in report["gpus"]]) == (
        "1",
        1,
        [2, 3, 4],
    )


@pytest.mark.gpu
def test_doctor_tries_the_routes_for_gpu_memory():
    out = run("doctor")[1]
    assert re.search(r"cuda_ipc +GPU .* GB/s.*\n +nixl +GPU .* GB/s", out), out


async def test_status_shows_memory_and_the_oldest_call_and_finds_a_runtime_by_pid(runtime):
    def load(pid):
        found = json.loads(run("status", "--json", "--pid", str(pid))[1])
        return next(each["load"] for each in found["processes"] if each["name"] == "Worker")

    actor = await al.spawn(Worker)
    idle = load(os.getpid())
    await al.call(actor, lambda self: self.keep(b"x" * (100 << 20)))
    began, calls = time.monotonic(), [actor.after("gate"), actor.hang()]
    busy = load(await actor.pid())
    assert (idle["oldest_call"], idle["oldest_call_seconds"]) == ("", 0)
    assert (
        busy["oldest_call"] == "after"
        and 0 < busy["oldest_call_seconds"] < time.monotonic() - began
    )
    assert 95 << 20 < busy["memory_bytes"] - idle["memory_bytes"] < 110 << 20
    assert re.search(
        r"Worker .* 1\d\d MiB +after\(\), \d+ s", run("status", f"--pid={os.getpid()}")[1]
    )
    code, _, err = run("stack", "Worker", "--pid", "1")
    assert code == 1 and "Process 1 is not the driver" in err
    await al.cancel(calls)
