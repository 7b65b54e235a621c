import jax
import pytest

from xtrain_jax.caching import digests


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    """The other tests turn the cache off. And a file that is edited while these run must not fail them."""
    monkeypatch.setattr(digests, "_IMPORTED_NS", float("inf"))
    before = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", True)
    yield
    jax.config.update("jax_enable_compilation_cache", before)
