"""Learners: each joins a kind of stages, an estimator and an update."""
