"""GEMMs. Each one on tensor cores is loaders, a k loop and an epilogue, plugged into one main loop."""
