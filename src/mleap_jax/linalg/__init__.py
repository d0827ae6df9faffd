"""Linear algebra: small dense matrices, and the factor of a sparse one."""
