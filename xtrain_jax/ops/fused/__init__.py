"""The products of a transformer layer with what stands between them, each as one op."""
