"""Where a function is not smooth: each atom h(c) has a smooth argument c and a convex h."""
