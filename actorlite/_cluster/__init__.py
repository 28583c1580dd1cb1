"""Starting and reaping processes, placement, and GPU identity."""
