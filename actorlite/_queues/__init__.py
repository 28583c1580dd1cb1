"""Queues of values, which any process can put to and get from."""
