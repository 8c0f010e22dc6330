"""Runs the groups that have no plan: those that a plugin compiled, and those of custom kernels."""
