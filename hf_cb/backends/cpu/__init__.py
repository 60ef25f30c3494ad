"""CPU kernels, compiled just in time by Numba. Importing this package imports Numba, so do it only when it pays.

Numba's cache watches only a kernel's own file: after editing `simd.py` or `tile.py`, delete `__pycache__/*.nb?`.
"""
