"""The Hessian at one point, behind one interface: dense, block-and-border, or products alone."""
