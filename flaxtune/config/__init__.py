"""The settings of a run: their schema, their YAML form, and schedules as plain data."""
