"""Checks a pull's target against a manifest, and plans the copies of each part."""

from actorlite._core.text import listing
from actorlite._data.destinations import target_of
from actorlite._data.plans import CopyPlan, Planner, Target
from actorlite._weights.manifest import Manifest, Named, pinned_address


class TargetPlan:
    """Holds addresses, and no tensor. It serves for as long as the fingerprint is the same."""

    def __init__(self, named: Named) -> None:
        self.fingerprint = named.fingerprint()
        self.pinned = pinned_address(named)
        self.manifest: Manifest | None = None
        self.labels = list(map(repr, named.names))
        found = map(target_of, range(len(named.names)), self.labels, named.tensors)
        self._by_name = dict(zip(named.names, found, strict=True))
        self.planner = Planner(self._by_name.values())
        self._matched = 0  # of the manifest's names
        self._targets: dict[int, list[Target]] = {}  # of each of the manifest's tensors
        self._parts: dict[int, CopyPlan] = {}

    def match(self, version: Manifest, complete: bool, untouched: bool) -> None:
        """Check the names that are new in the manifest and, if it is complete, that none lacks."""
        if self.manifest is version and self._matched == len(version.names) == len(self._by_name):
            return
        missing, different = [], []
        for name, number in version.names[self._matched :]:
            theirs = version.layouts[number]
            if (found := self._by_name.get(name)) is None:
                missing.append(name)
            elif (ours := found.layout).shape != theirs.shape or ours.dtype != theirs.dtype:
                different.append(
                    f"{name!r} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
                )
            else:
                self._targets.setdefault(number, []).append(found)
        theirs_named = {name for name, _ in version.names} if complete else self._by_name
        extra = [name for name in self._by_name if name not in theirs_named] if complete else []
        if missing or extra or different:
            faults = [f"it is missing {listing(missing)}"] * bool(missing)
            faults += [f"it has extra {listing(extra)}"] * bool(extra)
            faults += different[:8] + [f"{len(different) - 8:,} more differ"] * (len(different) > 8)
            state = "Nothing has been written." if untouched else "It is now partly written."
            raise ValueError(f"The target does not match the weights: {'; '.join(faults)}. {state}")
        self.manifest, self._matched = version, len(version.names)

    def part(self, index: int) -> CopyPlan:
        if index not in self._parts:
            assert self.manifest is not None
            layouts, chunks = self.manifest.layouts, self.manifest.parts[index]
            self._parts[index] = self.planner.plan(layouts, chunks, self._targets)
        return self._parts[index]
