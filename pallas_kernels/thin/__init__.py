"""Products of a few rows with dense or quantised weights, which last as long as those take to arrive."""
