"""The loss on a flat vector: the only layer that knows of chunks, devices and precision."""
