"""Heads that are fitted on fixed features."""
