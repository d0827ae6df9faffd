"""How a jaxpr is run, and on which rows: the only layer that knows of engines and devices."""
