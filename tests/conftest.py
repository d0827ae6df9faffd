import jax
import matplotlib

# Before any backend starts: the tests of `devices=` need several.
jax.config.update("jax_num_cpu_devices", 4)
matplotlib.use("Agg")
