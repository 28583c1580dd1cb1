"""Manages hosts and their processes: it joins hosts, and places, starts and reaps actors."""
