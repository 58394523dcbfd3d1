"""`load_tabular`, and a reader for each of its formats."""
