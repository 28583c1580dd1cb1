"""The runtime, handles, and the worker process with its mailbox."""
