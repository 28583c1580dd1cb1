"""Defines the functions that users call, and checks their arguments."""
