"""CPU kernels, compiled just in time by Numba. Importing this package imports Numba, so do it only when it pays."""
