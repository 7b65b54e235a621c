import jax
import pytest

from xtrain_jax.caching import digests


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    """The other tests turn the cache off. And a file that is edited before a test starts must not fail it."""
    monkeypatch.setattr(digests, "_AT_IMPORT", digests._change_times())
    before = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", True)
    yield
    jax.config.update("jax_enable_compilation_cache", before)
