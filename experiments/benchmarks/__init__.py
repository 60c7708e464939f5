"""Timings against peers, and of each feature at three sizes."""
