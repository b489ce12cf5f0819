//! The CUDA back end.

pub mod devices;
pub mod libraries;
