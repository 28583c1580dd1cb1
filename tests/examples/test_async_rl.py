import os
import re
import signal
import subprocess
import sys

import pytest

from support import ROOT, offline


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_job_stays_on_policy_through_the_death_of_each_actor(tmp_path, tiny_models, has_gpu):
    command = [*offline(), sys.executable, "-u", ROOT / "docs/examples/async_rl.py", "--steps=12"]
    command += ["--model", tiny_models[0], "--folder", tmp_path, "--staleness=0", "--save-every=2"]
    env = {"NCCL_DEBUG": "VERSION"} if has_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    victims = {3: "Trainer[1]", 5: "Generator[1]", 7: "Trainer[0]", 9: "Generator[0]"}
    pipe, output, pids = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}, "", {}
    with subprocess.Popen(command, env=os.environ | env, text=True, **pipe) as job:
        try:
            for line in job.stdout:
                output += line
                if ready := re.match(r"\((\S+) pid=(\d+)\) ready", line):
                    pids[ready[1]] = int(ready[2])
                step = re.match(r"step +(\d+)", line)
                if step and victims.get(int(step[1])) in pids:
                    os.kill(pids.pop(victims.pop(int(step[1]))), signal.SIGKILL)
        finally:
            job.kill() if sys.exception() else job.wait()
    assert job.returncode == 0 and not victims, output
    # Generators start with random weights of their own, so this shows that they have the trainer's.
    steps = re.findall(r"step +(\d+) .* off policy by ([\d.]+)", output)
    assert {int(n) for n, _ in steps} == set(range(1, 13))
    assert max(float(drift) for _, drift in steps) < 0.002
    assert {"0", "2", "6"} <= set(re.findall(r"ready, after step (\d+)", output))
    assert [folder.name for folder in tmp_path.iterdir()] == ["step-000012"]
    assert ("NCCL version" in output) == has_gpu
