"""Factor graphs over the assignments of agents to targets, and their file formats."""
