"""Numba loops over tables. They take NumPy arrays and know nothing of torch modules."""
