"""The "inline" route: a small host tensor travels inside the pickle, and is never stored."""

from actorlite_transports.interface import Pair, Quote, Transport


class Inline(Transport):
    name = "inline"
    optional = False

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        return "carries only host tensors of a few KiB"
