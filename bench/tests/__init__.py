"""Tests of the benchmark harness. They assert nothing about times."""
