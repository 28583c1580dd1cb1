"""Holds the transports, with one module for each route."""
