"""What the benchmark scripts share. It needs only the standard library."""
