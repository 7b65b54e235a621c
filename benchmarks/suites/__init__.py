"""One module a suite. Each has `cases()`, which must not touch the device, and may have `TARGETS`."""
