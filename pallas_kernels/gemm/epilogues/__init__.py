"""What a GEMM does with a finished accumulator."""
