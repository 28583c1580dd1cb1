"""Hosts on one machine: each has its own network, processes and name, and all share a bridge.

Nothing is named outside them, so they end with this process, and they reach no other network.
"""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil


def why_not():
    if missing := [tool for tool in ("ip", "nft", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"needs {', '.join(missing)}, from iproute2, nftables and util-linux"
    probe = "unshare -npfu --mount-proc sh -c 'ip link add b0 type bridge && nft add table inet t'"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        return "needs the right to make network namespaces, which root has"
    return None


class Host:
    def __init__(self, stack, name):
        self.name, self._stack = name, stack
        # Its first process reaps orphans, and ends, with all the others, when its input does.
        init = f"hostname {name}; ip link set lo up; echo; read _"
        command = ["unshare", "-npfu", "--mount-proc", "--kill-child", "sh", "-c", init]
        holder = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        stack.enter_context(holder).stdout.readline()
        (self._init,) = psutil.Process(holder.pid).children()
        self.pid = self._init.pid

    def prefix(self, cwd=None):
        return ["nsenter", f"-t{self.pid}", "-n", "-p", "-m", "-u", f"--wd={cwd or os.getcwd()}"]

    def shell(self, line):
        subprocess.run([*self.prefix(), "sh", "-ec", line], check=True)

    def start(self, *command, cwd=None, **env):
        """With stdout and stderr together in a pipe."""
        process = subprocess.Popen(
            [*self.prefix(cwd), *command],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(self._end)
        return process

    def actorlite(self, *arguments, **options):
        return self.start(sys.executable, "-m", "actorlite", *arguments, **options)

    def processes(self):
        """The command lines of what is running, its first process aside."""
        mine, found = os.readlink(f"/proc/{self.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                inside = os.readlink(f"/proc/{process.pid}/ns/pid") == mine
                if inside and process.pid != self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process.cmdline())
        return found

    def _end(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()


@contextlib.contextmanager
def network(count):
    """Hosts h0, h1, ... at 10.9.0.1, 10.9.0.2, ... and fd09::1, fd09::2, ..., on eth0."""
    with contextlib.ExitStack() as stack:
        hub = Host(stack, "hub")
        hub.shell("ip link add bridge0 type bridge; ip link set bridge0 up")
        hosts = [Host(stack, f"h{n}") for n in range(count)]
        for n, host in enumerate(hosts):
            host.address = f"10.9.0.{n + 1}"
            pair = f"ip link add v{n} netns {hub.pid} type veth peer name eth0 netns {host.pid}"
            subprocess.run(["unshare", "-n", *pair.split()], check=True)
            hub.shell(f"ip link set v{n} master bridge0 up")
            host.shell(
                f"ip address add {host.address}/24 dev eth0; ip link set eth0 up; "
                f"ip address add fd09::{n + 1}/64 dev eth0 nodad 2>/dev/null || true"
            )
        yield hosts
