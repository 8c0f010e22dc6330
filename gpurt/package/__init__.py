"""Reads and writes model packages: folders with several builds of a model. It makes no session."""
