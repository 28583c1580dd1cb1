"""Runs each measurement in a fresh process, in a network namespace that has loopback only."""

import importlib.util
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from fcntl import ioctl
from pathlib import Path


def isolate():
    """Run this script again in a network namespace of its own. Returns whether we are in one."""
    if "ISOLATED" in os.environ:
        with socket.socket() as sock:
            ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
        return True
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return True
    for flags in ("-n", "-rn"):
        if not subprocess.run(f"unshare {flags} true", shell=True, capture_output=True).returncode:
            command = ["unshare", flags, sys.executable, *sys.argv]
            os.execvpe("unshare", command, {**os.environ, "ISOLATED": "1"})
    return False


def why_not(system, isolated):
    name, _, variant = system.partition(":")
    if name not in ("ray", "monarch", "xoscar"):
        return None
    if not isolated:
        return "no network namespace can be made for it here"
    needs = [name, "nixl"] if variant == "nixl" else [name]
    missing = [name for name in needs if importlib.util.find_spec(name) is None]
    return f"{missing[0]} is not installed (the bench extra has it)" if missing else None


def has_gpu():
    probe = "import sys, ctypes; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


class Failed(SystemExit):
    pass


def measure(script, *arguments, timeout=600):
    """What the script prints after "samples", as JSON."""
    with subprocess.Popen(
        [sys.executable, script, *arguments],
        cwd=Path(__file__).parent,
        env={**os.environ, "LAUNCHED": str(time.monotonic())},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            out, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise Failed(f"{' '.join(arguments)} gave no result in {timeout:g} s.") from None
        finally:
            if process.returncode is None:  # with a peer's daemons, which would skew what follows
                os.killpg(process.pid, signal.SIGKILL)
    for line in out.splitlines():
        if line.startswith("samples "):
            return json.loads(line.removeprefix("samples "))
    raise Failed(f"{' '.join(arguments)} failed:\n{out}{errors}")
