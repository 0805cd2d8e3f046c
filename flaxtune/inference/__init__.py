"""Predicting, evaluating and explaining with a trained model."""
