"""Carries messages between processes: frames, the handshake, links and dispatch."""
