"""One module for each group of routes, with its request schemas."""
