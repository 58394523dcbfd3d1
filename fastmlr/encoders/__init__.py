"""From inputs to features. Each encoder fits, stores and restores itself."""
