"""The process that holds the model. Only it imports a model runtime."""
