"""Self-contained HTML reports of runs, comparisons and audits. Importing this package loads no submodule."""
