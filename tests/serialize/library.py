"""Plays a library that the classes of a script are built on."""

import functools

UNSET = object()
PLUGINS, MODELS = {}, {}
calls = 0


class Plugin:
    def __init_subclass__(cls, kind):
        cls.kind, PLUGINS[kind] = kind, cls


class Model:
    def __init_subclass__(cls):
        MODELS[cls.name] = cls


def is_unset(value):
    return value is UNSET


def counted(function):
    @functools.wraps(function)
    def wrapper():
        global calls
        calls += 1
        return function()

    return wrapper
