"""Minimising a quadratic plus atoms of linear functions, exactly.

An interior-point method shows which atoms hold the minimum, and linear algebra puts it on them.
"""
