"""The Gluon kernels for a few query rows, for every architecture."""
