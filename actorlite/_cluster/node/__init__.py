"""What each host runs: the node agent, which starts and reaps its processes."""
