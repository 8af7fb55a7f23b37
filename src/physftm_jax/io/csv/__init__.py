"""Text tables: reading them into datasets, and writing them."""
