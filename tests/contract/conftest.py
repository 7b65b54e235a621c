import jax
import pytest


@pytest.fixture(autouse=True, scope="package")
def quick_compilation():
    """These programs are tiny and run once or twice, so on a CPU optimising them is a third of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
