"""The transports, with one module for each route."""
