"""Sends the code of a script, a notebook or a closure, which its reader cannot import."""
