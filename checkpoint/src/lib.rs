//! Model downloads, configuration, weight files and memory arithmetic.
