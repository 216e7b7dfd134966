"""What a run is given: its settings, and the cores and memory of its host."""
