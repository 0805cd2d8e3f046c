"""Reading tables into typed cells, and converting their rows to examples."""
