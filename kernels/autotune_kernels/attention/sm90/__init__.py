"""The warp-specialized Gluon kernels for Hopper."""
