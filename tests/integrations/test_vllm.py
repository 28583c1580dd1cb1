"""Real vLLM, in an environment of its own, whose interpreter `VLLM_PYTHON` names."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT, offline

ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}:{ROOT / 'transports'}:{ROOT / 'tests/integrations'}",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # The CPU build needs these.
    "ONEDNN_MAX_CPU_ISA": "AVX512_CORE",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}


def run_job(*arguments, **environment):
    if not (python := os.environ.get("VLLM_PYTHON")):
        pytest.skip("needs vLLM, in the interpreter that VLLM_PYTHON names")
    command = [*offline(), python, *arguments]
    env = {**os.environ, **ENVIRONMENT, **environment}
    return subprocess.run(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


@pytest.mark.timeout(600)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("how", ["reloaded", "in place"])
def test_tokens_are_those_of_vllms_own_executor_before_and_after_a_pull(ranks, how):
    done = run_job(ROOT / "tests/integrations/engine_job.py", str(ranks), how)
    assert done.returncode == 0, done.stdout[-8000:]
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("found "))
    found = json.loads(line.removeprefix("found "))
    old, new = found["vllm"]
    assert old != new and found["ours"] == [old, new, old] and found["death is an error"]
    bundles, received = zip(*found["workers"], strict=True)
    assert list(bundles) == list(range(ranks))[::-1]
    copies = 1 if how == "in place" else ranks
    assert sum(received) == pytest.approx(2 * copies * found["nbytes"], rel=0.02)


def test_an_engine_core_with_no_runtime_is_told_what_to_set():
    source = "from actorlite.integrations.vllm import Executor; Executor._init_executor(None)"
    assert "with VLLM_ENABLE_V1_MULTIPROCESSING=0" in run_job("-c", source).stdout


def test_importing_actorlite_imports_no_integration():
    source = "import actorlite, sys; sys.exit(any('integrations' in name for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
