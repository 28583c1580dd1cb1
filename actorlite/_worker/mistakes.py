"""Says what to do instead, when a method fails only because it is in an actor."""

_NESTED_LOOP = frozenset({
    "asyncio.run() cannot be called from a running event loop",
    "Runner.run() cannot be called from a running event loop",
    "Cannot run the event loop while another loop is running",
    "This event loop is already running",
    "this event loop is already running.",
    "Already running asyncio in this thread",
})  # fmt: skip


def explain(error: BaseException) -> None:
    """Add advice to the message of such an error."""
    text = error.args[0] if type(error) is RuntimeError and len(error.args) == 1 else None
    if type(text) is str and text in _NESTED_LOOP:
        error.args = (
            f"{text.rstrip('.')}. An actor's methods run in its event loop. Await the work in an "
            "`async def` method, or spawn with al.options(threads=1), which runs plain methods and "
            "__init__ outside the loop.",
        )


def not_a_method(actor: str, name: str, value: object) -> TypeError:
    return TypeError(
        f"{actor}.{name} is not a method, but of type {type(value).__name__}. Read it with "
        f"al.call(actor, lambda self: self.{name})."
    )
