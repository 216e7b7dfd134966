"""Stands in for the plugin, which needs a card."""
