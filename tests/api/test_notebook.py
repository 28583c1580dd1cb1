"""A real Jupyter kernel. It runs in a script, since ZeroMQ keeps threads and descriptors."""

from support import is_gone, run_script

NOTEBOOK = r'''
    import os, time
    from jupyter_client.manager import start_new_kernel

    os.environ.update(JUPYTER_RUNTIME_DIR=".", IPYTHONDIR=".")
    manager, client = start_new_kernel(stderr=open("kernel.log", "w"))

    def cell(code, prints=None, then=lambda: None):
        """Its result or the name of its error. `prints` must show under this very cell."""
        sent, result, shown, idle = client.execute(code), None, "", False
        while not idle or (prints and prints not in shown):
            message = client.get_iopub_msg(timeout=30)
            content = message["content"]
            if message["parent_header"].get("msg_id") != sent:
                assert not prints or prints not in content.get("text", ""), "under another cell"
                continue
            idle |= content.get("execution_state") == "idle"
            result = content.get("ename") or content.get("data", {}).get("text/plain") or result
            shown += content.get("text", "")
            if prints and prints in shown:
                then, now = lambda: None, then
                now()
        return result

    def interrupt():
        """ipykernel acts on it in an `await` only when something else wakes its loop."""
        manager.interrupt_kernel()
        time.sleep(0.2)
        client.kernel_info()

    GREETER = """
    class Greeter:
        def greet(self, name):
            print("greeting", name)
            return "%s " + name
        async def hang(self):
            print("hanging")
            await asyncio.Event().wait()
        def count(self):
            yield from range(3)
    """
    try:
        assert cell("import asyncio, actorlite as al; runtime = await al.start()") is None
        cell(GREETER % "hello")
        assert cell("old = await al.spawn(Greeter)") is None
        assert cell("await old.greet('a')", prints="greeting a") == "'hello a'"
        cell(GREETER % "bonjour")
        assert cell("await (await al.spawn(Greeter)).greet('b')", prints="greeting b") == "'bonjour b'"
        assert cell("old.greet('c').result()", prints="greeting c") == "'hello c'"
        assert cell("[n async for n in old.count()]") == "[0, 1, 2]"
        for wait in ("await old.hang()", "old.hang().result()"):
            error = cell(wait, prints="hanging", then=interrupt)
            assert error in ("KeyboardInterrupt", "CancelledError"), error
            assert cell("await old.greet('d')", prints="greeting d") == "'hello d'"
        assert cell("_ = await al.start(); await old.greet('e')") == "'hello e'"
        print(cell("await al.call(old, lambda _: __import__('os').getpid())"))
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
'''


def test_cells_define_redefine_print_and_are_interrupted(tmp_path):
    assert is_gone(int(run_script(tmp_path, NOTEBOOK)))
