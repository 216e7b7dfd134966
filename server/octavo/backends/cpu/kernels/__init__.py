"""The compiled forward pass. `step.run_step` is the way in."""
