"""Plumbing that knows nothing of fine-tuning: files, the console, threads and the CPU."""
