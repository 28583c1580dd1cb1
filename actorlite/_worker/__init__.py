"""Runs an actor's side of a call: it boots the process, queues calls and runs them."""
