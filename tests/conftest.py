"""Fixtures: a runtime, and a check after every test that nothing is left over."""

import asyncio
import contextlib
import functools
import gc
import importlib.util
import os
import subprocess
import sys
import threading
import time

import hypothesis
import psutil
import pytest

import actorlite as al
from actorlite._api.runtime import _SharedRuntime
from actorlite._calls.process import Process
from actorlite._rpc.messages import AskStats
from support import MODEL, ROOT, eventually

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.device_count() > 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def libraries_have_opened_what_they_keep():
    """libuv keeps one pipe for good, from the first loop on. It is not ours to close."""
    with al.start():
        pass
    gc.freeze()  # so that the collections below look only at what tests make


def resources():
    descriptors = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            descriptors.add((name, os.readlink(f"/proc/self/fd/{name}")))
    with open("/proc/self/maps") as maps:
        mappings = {line for line in maps if "memfd:actorlite" in line}
    return {
        "processes": {p.pid for p in psutil.Process().children(recursive=True)} | marked(),
        "descriptors": {entry for entry in descriptors if not entry[1].startswith("/proc")},
        "threads": {thread.name for thread in threading.enumerate()},
        "shared memory": mappings | {name for name in os.listdir("/dev/shm") if is_ours(name)},
    }


def is_ours(name):
    """Beside another test, the files that its libraries have open meanwhile are not."""
    if name.startswith("__KMP_"):  # LLVM's OpenMP, as in conda's torch, makes one in each process
        return False
    return "PYTEST_XDIST_WORKER" not in os.environ or not name.startswith(
        ("sem.", "cuda", "nccl", "torch")
    )


def stays(name):
    """UCX unlinks a segment once it has filled it, and another test may be doing just that."""
    deadline = time.monotonic() + 5
    while name.startswith("ucx_") and time.monotonic() < deadline:
        if name not in os.listdir("/dev/shm"):
            return False
        time.sleep(0.01)
    return True


def marked():
    """Processes that an actor of these tests started, wherever they are in the process tree."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            env = process.environ()
            if "ACTORLITE_PROCESS" in env and env.get("TEST_RUN") == str(os.getpid()):
                found.add(process.pid)
    return found


@pytest.fixture(autouse=True)
def nothing_is_left_over(monkeypatch):
    monkeypatch.setenv("TEST_RUN", str(os.getpid()))
    before = resources()
    yield
    left_running = Process.current is not None
    al.shutdown().result()
    assert not left_running, "the test left a runtime running"
    gc.collect()
    left = {kind: now - before[kind] for kind, now in resources().items()}
    left["shared memory"] = {name for name in left["shared memory"] if stays(name)}
    assert not {kind: found for kind, found in left.items() if found}


@pytest.fixture
async def runtime(request, nothing_is_left_over):
    """Parametrize it indirectly to give `al.start` arguments."""
    tasks = asyncio.all_tasks()
    async with al.start(**getattr(request, "param", {})):
        yield
        if Process.current is not None and not request.session.testsfailed:
            await eventually(nothing_is_stored)
    assert asyncio.all_tasks() - tasks - {asyncio.current_task()} == set()


@pytest.fixture
def nvml(monkeypatch):
    """Eight GPUs on two sockets. Name it before `runtime`, and change it before it is used."""
    spec = importlib.util.spec_from_file_location("pynvml", ROOT / "tests/standins/pynvml.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "pynvml", module)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return module


@pytest.fixture
def eight_cudas(monkeypatch, request):
    """As `nvml`, and new processes get stand-ins for CUDA's driver and for CuPy too."""
    monkeypatch.setenv("STAND_IN_CUDA", "1")
    for folder in ("standins", "standins/cuda"):
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / folder), prepend=":")
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "tests/standins/cuda")])
    return request.getfixturevalue("nvml")


async def nothing_is_stored():
    gc.collect()  # pytest.raises ties the test's frame, and so its refs, into a cycle
    process = Process.current
    links = process.links
    for peer in _SharedRuntime.running.role.supervisor.processes.peers:
        report = links.to(peer).ask(AskStats(links.next_id()))
        await report
        assert report.error or report.value.objects == report.value.nbytes == 0, peer
    assert len(process.objects.table) == 0
    return True


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Two folders, each with a tiny random model of the examples' architecture."""
    folders = [str(tmp_path_factory.mktemp("model")) for _ in range(2)]
    command = [sys.executable, ROOT / "tests/examples/tiny_model.py", *folders]
    subprocess.run(command, check=True, capture_output=True)
    return folders


@pytest.fixture(scope="session")
def model(request):
    """The folder of the examples' language model, or of a tiny one if that cannot be downloaded."""
    patterns = ["*.json", "*.txt", "*.safetensors"]
    fetch = f"import huggingface_hub as hub; print(hub.snapshot_download({MODEL!r}, allow_patterns={patterns}))"
    done = subprocess.run([sys.executable, "-c", fetch], capture_output=True, text=True)
    return request.getfixturevalue("tiny_models")[0] if done.returncode else done.stdout.strip()
