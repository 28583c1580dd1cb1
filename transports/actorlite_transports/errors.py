"""The ways in which a route can fail."""


class Unavailable(Exception):
    """This route cannot serve here. Another one may."""


class Stalled(Exception):
    """The producer has sent nothing for this many seconds. No other route would do better."""
