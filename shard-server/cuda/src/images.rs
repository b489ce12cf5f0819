//! The kernels of kernels/images.cu, and the shapes that they suit.

use std::sync::Arc;

use shardfleet_backend::{Error, Precision, Result};

use crate::{
    compiler::{self, Unit},
    devices::Capability,
    ffi::driver::{Context, Kernel, Module},
    params::{
        AverageParams, EmbeddedParams, FullAttentionParams, GatedSumParams, HeadNormParams, MOMENT_THREADS,
        MomentParams, PlaceParams, ROTATED_HEAD, ROW_PADDING, ROW_THREADS, TurnParams, WARP_QUERIES, WindowParams,
    },
};

/// One of the kernels of kernels/full_attention.cuh, and how it divides its work.
#[derive(Clone, Copy)]
pub struct Variant {
    kind: &'static str,
    head_dim: u32,
    columns: u32,
    warps: u32,
    tiles: u32,
    keys: u32,
}

const fn variant(kind: &'static str, [head_dim, columns, warps, tiles, keys]: [u32; 5]) -> Variant {
    Variant { kind, head_dim, columns, warps, tiles, keys }
}

/// For each size of head, the fastest comes first.
const VARIANTS: [Variant; 7] = [
    variant("biased", [64, 64, 4, 1, 64]),
    variant("lean", [64, 64, 4, 1, 64]),
    variant("lean", [72, 80, 4, 1, 64]),
    variant("wide", [128, 128, 4, 2, 64]),
    variant("lean", [128, 128, 4, 1, 64]),
    variant("wide", [512, 256, 4, 1, 16]),
    variant("lean", [512, 128, 2, 1, 16]),
];

impl Variant {
    fn queries(self) -> u32 {
        self.warps * self.tiles * WARP_QUERIES
    }

    fn shared_bytes(self) -> u32 {
        let depth = self.head_dim.next_multiple_of(16);
        2 * ((self.queries() + self.keys) * (depth + ROW_PADDING) + self.keys * (self.columns + ROW_PADDING))
    }

    pub fn grid(self, rows: usize, heads: usize) -> [usize; 2] {
        [rows.div_ceil(self.queries() as usize), heads * self.head_dim.div_ceil(self.columns) as usize]
    }
}

/// Whether the kernels suit the heads of these text encoders and this transformer, and a VAE of these widths. The
/// first width is its latent's, and the second that of its attention.
pub fn check_image_shapes(text_heads: &[usize], head_dim: usize, widths: &[usize]) -> std::result::Result<(), String> {
    let is_odd = |&&width: &&usize| !width.is_multiple_of(8) || width > 8 * MOMENT_THREADS as usize;
    if let Some(other) = text_heads.iter().find(|&&head_dim| head_dim != 64) {
        Err(format!("GPUs run text encoders with head size 64, and this model has {other}"))
    } else if head_dim != ROTATED_HEAD as usize {
        Err(format!("GPUs run diffusion transformers with head size {ROTATED_HEAD}, and this model's is {head_dim}"))
    } else if ![128, 512].contains(&widths[1]) || widths.iter().any(|width| is_odd(&width)) {
        Err(format!("GPUs run a VAE whose widths are multiples of 8 and start at 128 or 512, not {widths:?}"))
    } else {
        Ok(())
    }
}

/// Whether the kernels suit a vision tower with heads of this size.
pub fn check_tower_heads(head_dim: usize) -> std::result::Result<(), String> {
    match [64, 72, 128].contains(&head_dim) {
        true => Ok(()),
        false => Err(format!(
            "GPUs run vision towers with head size 64, 72 or 128, and this model's is {head_dim}; \
             --language-model-only leaves the tower out"
        )),
    }
}

pub struct Images {
    pub rotate_halves: Kernel<TurnParams>,
    pub average_rows: Kernel<AverageParams>,
    pub embed_rows: Kernel<EmbeddedParams>,
    pub add_gated: Kernel<GatedSumParams>,
    pub norm_and_rotate: Kernel<HeadNormParams>,
    pub channel_moments: Kernel<MomentParams>,
    pub gather_patches: Kernel<WindowParams>,
    pub place_pixels: Kernel<PlaceParams>,
    /// Those whose shared memory the GPU has.
    attention: Vec<(Variant, Kernel<FullAttentionParams>)>,
}

impl Images {
    pub fn new(context: &Arc<Context>, capability: Capability, precision: Precision) -> Result<Self> {
        let module = Module::load(context, &compiler::cubin(capability, precision, Unit::Images)?)?;
        let (room, mut attention) = (context.shared_bytes()?, Vec::new());
        for it in VARIANTS.into_iter().filter(|it| it.shared_bytes() as usize <= room) {
            let name = format!("{}_full_attention_{}", it.kind, it.head_dim);
            attention.push((it, module.kernel(&name, 32 * it.warps, it.shared_bytes())?));
        }
        Ok(Self {
            rotate_halves: module.kernel("rotate_halves", ROW_THREADS, 0)?,
            average_rows: module.kernel("average_rows", ROW_THREADS, 0)?,
            embed_rows: module.kernel("embed_rows", ROW_THREADS, 0)?,
            add_gated: module.kernel("add_gated", ROW_THREADS, 0)?,
            norm_and_rotate: module.kernel("norm_and_rotate", ROW_THREADS, 0)?,
            channel_moments: module.kernel("channel_moments", MOMENT_THREADS, 64 * MOMENT_THREADS)?,
            gather_patches: module.kernel("gather_patches", ROW_THREADS, 0)?,
            place_pixels: module.kernel("place_pixels", ROW_THREADS, 0)?,
            attention,
        })
    }

    pub fn attention(&self, head_dim: usize, biased: bool) -> Result<&(Variant, Kernel<FullAttentionParams>)> {
        let suits = |it: &Variant| it.head_dim as usize == head_dim && biased == (it.kind == "biased");
        let found = self.attention.iter().find(|(variant, _)| suits(variant));
        found.ok_or_else(|| Error::Device(format!("the CUDA kernels have no such attention for head size {head_dim}")))
    }
}
