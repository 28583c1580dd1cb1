"""Runs the caller's side of a call: it sends calls through handles, and reads their results."""
