"""What users may rely on: the names, their signatures and their types."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import actorlite as al
from actorlite._core.operation import NoFuture
from support import ROOT, run_script

HERE = Path(__file__).parent


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def members(title, cls):
    for name in sorted(name for name in dir(cls) if not name.startswith("_")):
        member = getattr(cls, name)
        if member is getattr(NoFuture, name, None):
            continue  # it only raises an error
        if not inspect.isfunction(member):
            yield f"{title}.{name}"
        elif member.__module__.startswith("actorlite"):
            yield f"{title}.{name}{signature(member)}"


def surface():
    for name in sorted(al.__all__):
        value = getattr(al, name)
        if not isinstance(value, type):
            yield f"{name}{signature(value)}"
        elif issubclass(value, Exception):
            yield f"{name}: {value.__base__.__name__}"
        else:
            yield name + signature(value) * (
                value in (al.Executor, al.Group, al.Pool, al.Queue, al.Shard, al.WeightChannel)
            )
            yield from members(name, value)
    yield from members("options()", type(al.options()))
    yield from (f"options({name}=)" for name in sorted(al._api.options._CHECKS))
    yield from members("context()", al._worker.context.Context)
    yield from members("stats()", al._api.values.Stats)
    yield from members("cluster().hosts[]", al._rpc.records.Host)


def test_the_public_names_and_signatures_are_pinned():
    """A line may be added. One that is changed or removed breaks a user's program."""
    assert list(surface()) == (HERE / "surface.txt").read_text().splitlines()
    assert {name for name in vars(al) if not name.startswith("_")} == set(al.__all__)


def test_the_reference_has_every_name_and_every_functions_signature():
    reference = (ROOT / "docs/api.md").read_text().replace('"', "'")
    for name in al.__all__:
        value = getattr(al, name)
        assert f"al.{name}{'' if isinstance(value, type) else signature(value)}" in reference


def test_mypy_accepts_a_users_program_and_catches_its_mistakes(tmp_path):
    program = HERE / "typed_program.py"
    command = [sys.executable, "-m", "mypy", "--strict", "--no-error-summary", program]
    done = subprocess.run(
        command,
        cwd=ROOT,
        env={**os.environ, "MYPYPATH": "transports"},
        capture_output=True,
        text=True,
    )
    errors = set(re.findall(r"^(?:.*/)?(\w+\.py:\d+): error", done.stdout, re.MULTILINE))
    lines = enumerate(program.read_text().splitlines(), 1)
    assert errors == {f"{program.name}:{n}" for n, line in lines if line.endswith("# wrong")}
    assert run_script(tmp_path, program.read_text()) == "4.0\n"


def test_with_no_extra_it_works_and_names_what_is_missing(tmp_path):
    source = """
        import sys
        for name in ("torch", "numpy", "cupy", "nixl", "nixl_cu12", "nixl_cu13", "prometheus_client"):
            sys.modules[name] = None
        import actorlite as al

        class Actor:
            def make(self):
                return bytes(2_000_000)

        for routes in (None, ["nixl"]):
            with al.start(transports=routes):
                try:
                    print(len(al.spawn(Actor).result().make().result()))
                    al.prometheus_collector()
                except (al.TransferError, ImportError) as error:
                    print(error)
    """
    size, metrics, nixl = run_script(tmp_path, source).splitlines()
    assert size == "2000000" and "metrics extra: pip install prometheus-client" in metrics
    assert "nixl extra: pip install nixl" in nixl


def test_an_actor_imports_only_the_names_that_it_uses(tmp_path):
    source = """
        import sys, actorlite as al

        class Plain:
            def has_queues(self):
                al.context()
                before = "actorlite._queues" in sys.modules
                return before, al.Queue.__name__

        with al.start():
            print(*al.spawn(Plain).result().has_queues().result(), set(al.__all__) <= set(vars(al)))
    """
    assert run_script(tmp_path, source) == "False Queue True\n"
