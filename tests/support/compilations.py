"""Counts what XLA compiles, and what is read from the cache instead."""

import contextlib

import jax


@contextlib.contextmanager
def _timed(suffix):
    events = []

    def listen(event, seconds, **_):
        if event.endswith(suffix):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def compilations():
    return _timed("backend_compile_duration")


def cache_hits():
    return _timed("cache_retrieval_time_sec")
