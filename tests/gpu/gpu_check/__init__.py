"""The parts of tests/gpu/run. Only `with_transformers` imports anything outside the standard library."""
