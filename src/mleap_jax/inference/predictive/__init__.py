"""The distribution of a response, from `nll` alone."""
