"""The plan for filling a target: checks it against a manifest, and says which bytes go where."""

from actorlite._core.text import listing
from actorlite._data.in_place import why_unwritable
from actorlite._weights import manifest
from actorlite._weights.fetching import Copies
from actorlite._weights.manifest import Manifest, Named, Row
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.memory.layout import Layout

# The copies for each library and device, with a layout of that kind to find its stream by.
ByQueue = dict[tuple[str, str | None], tuple[Layout, Copies]]


def add_move(queues: ByQueue, buffer: Buffer, row: Row) -> None:
    _, start, nbytes, span, offset = row
    kind = buffer.layout.library, buffer.layout.gpu
    if kind not in queues:
        queues[kind] = buffer.layout, Copies(buffer.layout.gpu)
    queues[kind][1].moves[buffer.address + start, nbytes] = span, offset


class TargetPlan:
    """It holds addresses, and no tensor. It serves for as long as the fingerprint is the same."""

    def __init__(self, named: Named) -> None:
        self.fingerprint = named.fingerprint()
        self.manifest: Manifest | None = None
        self._buffers: dict[str, tuple[int, Buffer]] = {}  # with its position in the target
        self._matched = 0  # of the manifest's names
        self._targets: dict[int, list[tuple[int, Buffer]]] = {}  # of each of the manifest's tensors
        self._parts: dict[int, tuple[ByQueue, list[tuple[int, Row]]]] = {}
        for position, (name, tensor) in enumerate(zip(named.names, named.tensors, strict=True)):
            buffer = manifest.describe(name, tensor)
            if reason := why_unwritable(buffer.layout.library, tensor):
                raise ValueError(f"{name!r} cannot be filled: {reason}.")
            self._buffers[name] = position, buffer._replace(tensor=None)

    def match(self, version: Manifest, complete: bool, untouched: bool) -> None:
        """Check the names that are new in the manifest; and, if it is complete, that none lacks."""
        if self.manifest is version and self._matched == len(version.names) == len(self._buffers):
            return
        missing, different = [], []
        for name, number in version.names[self._matched :]:
            theirs = version.layouts[number]
            if (found := self._buffers.get(name)) is None:
                missing.append(name)
            elif (ours := found[1].layout).shape != theirs.shape or ours.dtype != theirs.dtype:
                different.append(
                    f"{name!r} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
                )
            else:
                self._targets.setdefault(number, []).append(found)
        theirs_named = {name for name, _ in version.names} if complete else self._buffers
        extra = [name for name in self._buffers if name not in theirs_named] if complete else []
        if missing or extra or different:
            faults = [f"it is missing {listing(missing)}"] * bool(missing)
            faults += [f"it has extra {listing(extra)}"] * bool(extra)
            faults += different[:8] + [f"{len(different) - 8:,} more differ"] * (len(different) > 8)
            state = "Nothing has been written." if untouched else "It is now partly written."
            raise ValueError(f"The target does not match the weights: {'; '.join(faults)}. {state}")
        self.manifest, self._matched = version, len(version.names)

    def part(self, index: int) -> tuple[ByQueue, list[tuple[int, Row]]]:
        """The direct copies; and (position, row) for targets that are not contiguous."""
        if index not in self._parts:
            assert self.manifest is not None
            queues, awkward = ByQueue(), []
            for row in self.manifest.parts[index]:
                for position, buffer in self._targets[row[0]]:
                    add_move(queues, buffer, row) if buffer.address else awkward.append(
                        (position, row)
                    )
            self._parts[index] = queues, awkward
        return self._parts[index]
