"""Dense GEMMs: 16-bit, emulated float32, and float64."""
