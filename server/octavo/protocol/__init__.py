"""What the gateway and the worker share: their messages, and the meaning of a constraint."""
