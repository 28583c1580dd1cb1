"""Turns users' values, classes and exceptions into bytes, and back."""
