"""The run directory: its files, every stored key, and the migrations of earlier formats."""
