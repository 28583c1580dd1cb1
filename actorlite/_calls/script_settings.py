"""Gives an actor the spawner's command line and logging levels, as it never runs the script."""

import logging
import sys

from actorlite._rpc.messages import LogHandler, ScriptSettings

_STYLES = {logging.PercentStyle: "%", logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


def capture() -> ScriptSettings:
    # A logger of a library's own class is left for that library to make.
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    plain = {
        "" if each is logging.root else each.name: each
        for each in loggers
        if each is logging.root or (type(each) is logging.Logger and each.name.isprintable())
    }
    handlers = dict(getattr(logging.lastResort, "of_spawner", {}))
    for name, logger in plain.items():
        if real := [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]:
            handlers[name] = _describe(real)
    return ScriptSettings(
        argv=[str(word).encode(errors="surrogatepass") for word in sys.argv],
        levels={name: int(each.level) for name, each in plain.items() if each.level or not name},
        handlers=handlers,
        disabled=int(logging.root.manager.disable),
    )


def apply(settings: ScriptSettings) -> None:
    sys.argv[:] = [word.decode(errors="surrogatepass") for word in settings.argv]
    for name, level in settings.levels.items():
        logging.getLogger(name).setLevel(level)
    logging.disable(settings.disabled)
    logging.lastResort = _LastResort(settings.handlers)


def _describe(handlers: list[logging.Handler]) -> LogHandler:
    """Describe the handler that writes to the terminal, or else the one that takes the most."""
    handler = min(handlers, key=lambda each: (isinstance(each, logging.FileHandler), each.level))
    formatter = handler.formatter
    head = int(handler.level), vars(handler).get("stream") is sys.stdout
    if type(formatter) is not logging.Formatter or not (formatter._fmt or "").isprintable():
        return LogHandler(*head)
    style = _STYLES.get(type(formatter._style), "%")
    return LogHandler(*head, formatter._fmt, formatter.datefmt, style)


class _LastResort(logging.Handler):
    """Prints the records that no handler takes, as the spawner's nearest handler would have.

    It is not the root logger's handler, as an actor's own `basicConfig()` would then do nothing.
    """

    def __init__(self, of_spawner: dict[str, LogHandler]) -> None:
        super().__init__()
        self.of_spawner = of_spawner

    def emit(self, record: logging.LogRecord) -> None:
        name = record.name
        while name and name not in self.of_spawner:
            name = name.rpartition(".")[0]
        handler = self.of_spawner.get(name) or LogHandler(logging.WARNING)
        if record.levelno >= handler.level:
            try:
                stream = sys.stdout if handler.to_stdout else sys.stderr
                stream.write(_format(handler, record) + "\n")
            except Exception:
                self.handleError(record)


def _format(handler: LogHandler, record: logging.LogRecord) -> str:
    try:
        formatter = logging.Formatter(handler.format, handler.date_format, handler.style)  # type: ignore[arg-type]
        return formatter.format(record)
    except (KeyError, ValueError):  # it has a field that a filter of the script's adds
        return logging.Formatter().format(record)
