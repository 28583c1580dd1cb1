"""Records traces and metrics of a runtime."""
