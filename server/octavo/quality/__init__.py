"""Measuring what a number format costs, and built-in texts to measure on."""
