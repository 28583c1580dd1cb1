"""Places, starts, restarts and ends actors, as the driver's control plane."""
