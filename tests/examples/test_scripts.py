import re
import subprocess
import sys

import pytest

import namespaces
from support import ROOT, offline, run_script


def ppo(*arguments):
    command = [sys.executable, ROOT / "docs/examples/ppo_cartpole.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_ppo_learns_and_its_batches_take_a_fast_route():
    done = ppo()
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Learned: .* is ([\d.]+)\.", done.stdout)[1]) >= 475
    assert re.search(r"learner +(shm|cuda_ipc) [\d,]+\n", done.stdout)


@pytest.mark.gpu
def test_on_a_gpu_the_learner_gets_all_its_bytes_by_cuda_ipc():
    assert re.search(r"learner +cuda_ipc [\d,]+\n", ppo("--rounds=2").stdout)


def test_ppo_fails_if_it_does_not_learn():
    done = ppo("--rounds=1")
    assert done.returncode == 1 and "Did not learn" in done.stderr


PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_programs_in_the_docs_run(tmp_path, page):
    for source in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if "import pytest" in source:
            arguments = ["script.py", "-c", str(ROOT / "pyproject.toml"), "-pno:cacheprovider"]
            source += f'if __name__ == "__main__": raise SystemExit(pytest.main({arguments}))'
        run_script(tmp_path, source)


def test_the_docs_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            assert not anchor or anchor in [title.replace(" ", "-") for title in headings], page


def test_the_benchmarks_run_and_check_their_results(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/run.py", "--no-peers", "--rounds=1"]
    command += ["--out", tmp_path, "start-up", "host-4k"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| 4 KiB tensor |" in done.stdout and (tmp_path / "results.json").exists()


@pytest.mark.parametrize(
    ("size", "backend"), [(2, "gloo|NCCL"), pytest.param(1, "NCCL", marks=pytest.mark.gpu)]
)
def test_the_sharded_layer_equals_the_unsharded_one(size, backend):
    example = ROOT / "docs/examples/tensor_parallel.py"
    command = [*offline(), sys.executable, example, f"--size={size}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"bundle {size} on .*\n{size} shards with ({backend})", done.stdout)


def test_the_tables_that_a_benchmark_prints_replace_its_block(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import publish

    printed = "noise\n| A | B |\n|---|---|\n| 1 | \\1 |\n| C |\n| --- |\nmore noise\n| 3 |\n"
    assert publish.tables_in(printed) == [[["A", "B"], ["1", "\\1"]], [["C"], ["3"]]]
    block = "<!-- {}: x.py -->\n{}<!-- end -->\n"
    (page := tmp_path / "page.md").write_text(block.format("a", "old") + block.format("a-b", ""))
    publish.replace_block(page, "a", "\\1\n")
    assert page.read_text() == block.format("a", "\n\\1\n\n") + block.format("a-b", "")


def test_a_short_chaos_run_finds_no_fault(monkeypatch, tmp_path):
    monkeypatch.setenv("UCX_POSIX_DIR", str(tmp_path))  # a kill as NIXL sets up leaves a file there
    command = [sys.executable, ROOT / "benchmarks/chaos.py", "--kills=30", "--audit-every=15"]
    command += ["--hosts=1"] * bool(namespaces.why_not())
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| kills | 30 |" in done.stdout
