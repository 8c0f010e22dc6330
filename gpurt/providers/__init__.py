"""Loads, registers, selects and calls execution providers, built-in ones and plugins alike."""
