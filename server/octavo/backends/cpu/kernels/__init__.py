"""What ops are built from: kernels that several of them share, and the runner that calls them."""
