//! Chat templates, encoding and incremental decoding.
