"""Autotuning: checks and times kernel candidates on the user's GPU, once, and caches the best."""
