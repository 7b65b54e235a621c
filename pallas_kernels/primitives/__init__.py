"""All inline PTX and MLIR, each block beside its form for the interpreter."""
