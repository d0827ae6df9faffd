import gc

import jax
import matplotlib

# Before any backend starts: the tests of `devices=` need several.
jax.config.update("jax_num_cpu_devices", 4)
matplotlib.use("Agg")
# Tracing makes millions of small objects, and by default the collector keeps going over them.
gc.set_threshold(100_000, 20, 20)
