"""Tasks: target parsing, losses, metrics and calibration for each type of prediction problem."""
