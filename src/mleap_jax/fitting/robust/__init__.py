"""Errors that hold when the likelihood is wrong, or when its rows are a sample."""
