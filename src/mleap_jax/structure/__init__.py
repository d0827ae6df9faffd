"""What a jaxpr shows of a Hessian: how rows read the parameters, and which of them meet."""
