"""Comparing schedules over a grid of runs."""
