"""Octavo's own engine: scheduling, paging and sampling above an `Executor`."""
