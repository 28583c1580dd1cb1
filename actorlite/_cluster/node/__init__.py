"""Runs the node agent, which starts and reaps the processes of one host."""
