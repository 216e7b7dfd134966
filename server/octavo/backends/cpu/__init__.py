"""The `cpu` back end: a decoder on Octavo's own kernels."""
