"""Minimisers. They see an objective on a flat vector, and nothing of rows or pytrees."""
