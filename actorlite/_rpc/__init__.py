"""Carries messages between processes, in frames over authenticated TCP connections."""
