"""Ctrl-C must not leave a lock held.

Python 3.13 compiles some loops so that their jump back lies outside the `with` around them, and an
interrupt that lands on that jump skips `__exit__`. It is too rare to provoke, so we read bytecode.
"""

import ast
import dis
import re
import sys
import types

import pytest

from support import ROOT

NEVER_ON_THE_MAIN_THREAD = {
    "CallTimeouts._look",
    "Poller._catch_up",
    "RefTable.holders",
    "Store.listing",
    "TaskRunner._on_take_back",
    "Transfer._handle",
}
LOCK = re.compile(r"lock$|^(_starting|busy)$")


def functions(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from functions(constant)


def unguarded(source):
    """The functions that have such a jump under a lock."""
    locked = {
        line
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.With)
        and any(LOCK.search(ast.unparse(item.context_expr)) for item in node.items)
        for line in range(node.body[0].lineno, node.end_lineno + 1)
    }
    for code in functions(compile(source, "", "exec")):
        bytecode = dis.Bytecode(code)
        guarded = {at for each in bytecode.exception_entries for at in range(each.start, each.end)}
        jumps = [op for op in bytecode if op.opname == "JUMP_BACKWARD"]
        if code.co_name == "<genexpr>":
            continue  # its frame holds no lock
        if any(op.positions.lineno in locked and op.offset not in guarded for op in jumps):
            yield code.co_qualname


@pytest.mark.skipif(sys.version_info[:2] != (3, 13), reason="only Python 3.13 compiles loops so")
def test_no_loop_lets_an_interrupt_skip_the_release_of_a_lock():
    if not list(unguarded("with lock:\n    while busy:\n        work()")):
        pytest.skip("this release has fixed it")
    paths = [*ROOT.glob("actorlite/**/*.py"), *ROOT.glob("transports/**/*.py")]
    found = {name for path in paths for name in unguarded(path.read_text())}
    assert found == NEVER_ON_THE_MAIN_THREAD
