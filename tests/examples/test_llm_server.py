"""The real server, in a network namespace, as gloo listens on every interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import offline


def check(folder, *arguments):
    command = [*offline(), sys.executable, Path(__file__).with_name("llm_client.py"), *arguments]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.timeout(400)
def test_two_ranks_stream_what_the_model_generates_and_the_server_drains(tmp_path, model):
    check(tmp_path, "answers", model)


@pytest.mark.timeout(400)
def test_through_a_swap_a_scale_and_crashes_only_begun_streams_fail_and_none_mixes_versions(
    tmp_path, tiny_models
):
    check(tmp_path, "load", *tiny_models)
