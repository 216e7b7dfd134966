"""Finding a model, describing it, and keeping what is made from it."""
