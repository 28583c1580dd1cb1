"""The caller's side of a call: handles, submitting, streams and a group's results."""
