//! The constants and structs of kernels/params.cuh, which documents them.

use bytemuck::{Pod, Zeroable};
use shardfleet_backend::Gate;

pub use crate::ffi::memory::Half;
use crate::ffi::memory::Ptr;

include!(concat!(env!("OUT_DIR"), "/params.rs"));

const _: () = assert!(PAGE_TOKENS as usize == shardfleet_backend::BLOCK_SIZE);
const _: () = assert!(ALTERNATIVES as usize == shardfleet_backend::MAX_ALTERNATIVES);

const _: () = assert!(SUM_DEPTH as usize == shardfleet_backend::MAX_SUM_DEPTH);
const _: () = assert!(DELTA_TAPS as usize == shardfleet_backend::TAPS);
const _: () = assert!(TILE_KEYS as usize == shardfleet_backend::WINDOW_ALIGNMENT);

const _: () = assert!(BIAS_REACH as usize == shardfleet_backend::BIAS_REACH);
const _: () = assert!(STRIP as usize == shardfleet_backend::STRIP);
const _: () = assert!(RANK_STEP as usize == shardfleet_backend::RANK_STEP);
const _: () = assert!(MAX_MODULES as usize == shardfleet_backend::MAX_MODULES);

impl Slots {
    /// For a product in which no row has an adapter.
    pub const UNUSED: Self = Self {
        of_rows: Ptr::NULL,
        shapes: Ptr::NULL,
        values: Ptr::NULL,
        first_strips: Ptr::NULL,
        strip_modules: Ptr::NULL,
        shrunk: Ptr::NULL,
        slot_values: 0,
        max_rank: 0,
        modules: 0,
        input_stride: 0,
        first_up: 0,
    };

    pub fn are_used(&self) -> bool {
        self.of_rows.address() != 0
    }
}

impl From<Gate> for Gating {
    fn from(gate: Gate) -> Self {
        match gate {
            Gate::Silu => Self { kind: GATE_SILU, ..Self::default() },
            Gate::Gelu => Self { kind: GATE_GELU, ..Self::default() },
            Gate::GeluTanh => Gate::ScaledGeluTanh { factor: 1.0 }.into(),
            Gate::ScaledGeluTanh { factor } => Self { kind: GATE_GELU_TANH, alpha: factor, limit: 0.0 },
            Gate::Clamped { alpha, limit } => Self { kind: GATE_CLAMPED, alpha, limit },
        }
    }
}

/// The stride of rows of this width. Kernels move eight elements at a time, and cuBLAS is fastest on the same terms.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(8)
}
