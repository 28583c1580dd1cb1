"""The driver's control plane: it places, starts, restarts and ends actors."""
