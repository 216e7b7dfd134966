"""One package for each way of running a model. Only the worker imports them."""
