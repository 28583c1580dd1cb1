"""Handles, groups and streams; the worker process and its mailbox; the runtime's two ends."""
