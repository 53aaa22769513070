"""The kernel families. They never import the planner."""
