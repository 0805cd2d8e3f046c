"""Assigning examples to splits without data leakage."""
