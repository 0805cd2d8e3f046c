"""Array operations, with implementations tuned for each backend."""
