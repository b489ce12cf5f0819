//! The arithmetic.
//!
//! Invariant: a row's result depends on that row alone. Every floating-point sum has one order, fixed by absolute
//! indices, and threads and tiles divide only the outputs. So no batch, chunking or thread count changes a bit.
//!
//! Each kernel has a plain twin in `tests`.
#![allow(unsafe_code)]
// Tiles index several fixed-size arrays at once; iterators would hide the register layout.
#![allow(clippy::needless_range_loop)]

pub mod adapters;
pub mod attention;
mod blocked;
pub mod compact;
pub mod convolution;
pub mod delta_net;
pub mod experts;
mod fixed;
mod float;
mod fp4;
mod fp8;
pub mod full_attention;
mod kv_page;
pub mod kv_pool;
pub mod linear;
pub mod matrix;
pub mod modulation;
mod nibbles;
pub mod norm;
mod output;
mod packed;
pub mod peak;
pub mod pool;
mod rotated;
mod row_blocks;
pub mod rows;
pub mod scratch;
pub mod simd;
pub mod softmax;
mod stretch;
#[cfg(test)]
mod tests;
mod tile;
