"""Reading, decoding, splitting and batching datasets."""
