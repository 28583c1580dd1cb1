"""Frames, messages, the handshake, links between processes, and the I/O thread."""
