"""Scalar kernels φ(t) of a profile φ and a squared Hilbert distance t."""
