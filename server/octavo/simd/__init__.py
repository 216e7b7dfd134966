"""The vector layer: the only code that speaks LLVM, so that kernels read as plain Python."""
