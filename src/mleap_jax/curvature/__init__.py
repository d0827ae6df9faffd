"""The Hessian at one point, behind one interface: dense, sparse, or products alone."""
