"""What run.py measures, on which peers, and the marks that we aim for."""

from typing import NamedTuple

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Row(NamedTuple):
    title: str
    workload: tuple[str, ...]  # a function of measure.py, and its arguments
    peers: tuple[str, ...]
    marks: dict[str, float]  # how many times better than a peer at its best, or than "best" of all
    unit: str = "time"  # or "rate", or "bytes"
    floors: tuple[str, ...] = ("floor",)
    at_most: float | None = None  # seconds
    within: tuple[str, float] | None = None  # at most this many times the time of Pipes, or a floor

    def show(self, figure):
        if self.unit == "rate":
            return f"{1 / figure:,.{0 if figure < 0.01 else 1}f}/s"
        if self.unit == "bytes":
            return f"{figure / MIB:,.0f} MiB"
        if figure < 1e-3:
            return f"{figure * 1e6:,.0f} µs"
        return f"{figure * 1e3:,.{1 if figure < 0.1 else 0}f} ms"


def tensors(nbytes, device, count=1, mode=""):
    return "tensors", str(nbytes), device, str(count), mode


RAY = ("ray",)
ALL = ("ray", "monarch", "xoscar")
RAY_ON_HOST = ("ray", "ray:zero-copy", "ray:nixl")
ON_HOST = (*RAY_ON_HOST, "monarch", "monarch:buffers", "xoscar", "xoscar:buffers")
IN_PLACE = ("ray:nixl", "monarch:buffers", "xoscar:buffers")
ON_GPU = ("ray", "ray:cuda_ipc", "ray:nixl")
BLOCKING = "actorlite:result"  # a row that has it is judged by the slower of the two ways to wait
MESSAGES = ("floor:sleep", "floor:spin")
COPIES = ("floor", "floor:threads")
EMPTY = "actorlite:empty"

CALLS = {
    "four-envs": Row(
        "a step of four actors",
        ("step_envs", "4"),
        (BLOCKING, "ray", "xoscar", "pipes"),
        {"ray": 8},
        floors=MESSAGES,
        within=("pipes", 2.5),
    ),
    "lone-call": Row(
        "one call after a 3 ms pause",
        ("round_trip", "0.003"),
        (BLOCKING, *ALL, "pipes"),
        {},
        floors=MESSAGES,
        within=("pipes", 1.4),
    ),
    "round-trip": Row(
        "small call, round trip",
        ("round_trip",),
        (BLOCKING, *ALL, "pipes"),
        {"ray": 20},
        floors=MESSAGES,
    ),
    "in-flight": Row(
        "small calls, 1,000 in flight",
        ("in_flight",),
        (BLOCKING, *ALL),
        {"ray": 40, "xoscar": 7},
        "rate",
        MESSAGES,
    ),
    "many-callers": Row(
        "eight actors calling one",
        ("many_callers", "8"),
        (BLOCKING, "ray", "pipes"),
        {},
        "rate",
        MESSAGES,
    ),
    "array-4k": Row(
        "4 KiB array",
        ("array", str(4 * KIB)),
        (BLOCKING, "ray", "xoscar"),
        {"ray": 10, "xoscar": 3},
        floors=MESSAGES,
    ),
    "host-4k": Row(
        "4 KiB tensor",
        tensors(4 * KIB, "cpu"),
        (BLOCKING, *ON_HOST),
        {"ray": 10, "xoscar": 3},
        floors=MESSAGES,
    ),
}
TENSORS = {
    "host-64m": Row(
        "64 MiB tensor",
        tensors(64 * MIB, "cpu"),
        ON_HOST,
        {"ray": 1.3},
        floors=COPIES,
        within=("floor", 1.15),
    ),
    "host-writes": Row(
        "64 MiB, and the reader writes it all",
        tensors(64 * MIB, "cpu", 1, "writes"),
        RAY,
        {},
        floors=COPIES,
    ),
    "host-empty": Row(
        "64 MiB, filled in `al.empty`",
        tensors(64 * MIB, "cpu", 1, "empty"),
        ("ray:zero-copy",),
        {},
        within=("floor", 1.3),
    ),
    "host-four": Row(
        "64 MiB array, put for four actors",
        ("fan_out", str(64 * MIB), "4"),
        RAY,
        {"ray": 1.5},
        floors=(),
    ),
    "host-256": Row(
        "256 tensors of 256 KiB",
        tensors(256 * KIB, "cpu", 256),
        ON_HOST,
        {"best": 1.8},
        floors=COPIES,
    ),
    "host-live": Row(
        "64 MiB, `copy=False` and `into=`",
        tensors(64 * MIB, "cpu", 1, "live"),
        IN_PLACE,
        {},
        floors=COPIES,
    ),
    "job": Row(
        "a whole job's steps", ("job", "cpu"), (EMPTY, *RAY_ON_HOST[:2]), {"ray": 3}, "rate"
    ),
}
STARTS = {
    "start-up": Row("script start to first reply", ("start_up",), ALL, {"ray": 8, "monarch": 1}),
    "memory": Row("memory, driver and one actor", ("memory",), ALL, {"ray": 8}, "bytes"),
    "64-actors": Row("64 actors, to their first replies", ("many_actors", "64"), RAY, {"ray": 3}),
    "one-stream": Row("one stream", ("one_stream",), RAY, {"ray": 20}, "rate", ()),
    "streams": Row("1,000 streams, a third hanging up", ("streams",), RAY, {"ray": 20}, "rate", ()),
}
GPU = {
    "gpu-4k": Row(
        "4 KiB GPU tensor",
        tensors(4 * KIB, "cuda"),
        (BLOCKING, *ON_GPU),
        {"ray": 5},
        floors=MESSAGES,
        within=("floor", 1.6),
    ),
    "gpu-1g": Row(
        "1 GiB GPU tensor",
        tensors(GIB, "cuda"),
        ON_GPU[1:],
        {},
        floors=MESSAGES,
        within=("floor", 1.1),
    ),
    "gpu-live": Row(
        "1 GiB GPU, `copy=False` and `into=`",
        tensors(GIB, "cuda", 1, "live"),
        ON_GPU[1:],
        {},
        floors=MESSAGES,
        within=("floor", 1.3),
    ),
    "gpu-empty": Row(
        "1 GiB GPU, `al.empty` and `al.view`",
        tensors(GIB, "cuda", 1, "empty"),
        ON_GPU[1:],
        {"ray": 5},
        floors=MESSAGES,
        within=("floor", 1.4),
    ),
    "gpu-job": Row(
        "a whole job's steps, on the GPU", ("job", "cuda"), (EMPTY, *ON_GPU), {"ray": 6}, "rate"
    ),
    "gpu-first": Row(
        "the first GPU transfer",
        ("first_tensor", str(4 * KIB), "cuda"),
        RAY,
        {},
        floors=(),
        at_most=0.1,
    ),
}
TABLES = {"Calls": CALLS, "Large tensors": TENSORS, "Starts and streams": STARTS, "On a GPU": GPU}
ROWS = CALLS | TENSORS | STARTS | GPU
