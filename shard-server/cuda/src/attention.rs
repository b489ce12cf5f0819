//! The KV pool, and the launches that write and read it.

use std::{f32::consts::LOG2_E, sync::Arc};

use shardfleet_backend::{AttentionShape, BLOCK_SIZE, Error, HeadShape, Limits, Norm, Result, Span};

use crate::{
    Options,
    buffer::Buffer,
    ffi::{
        driver::{Attribute, Context, Kernel, Module},
        memory::{Array, Ptr},
    },
    params::{
        AttentionParams, HeadGroup, MERGE_THREADS, Mass, MergeParams, NARROW_HEAD, ROW_PADDING, ROW_THREADS,
        RotateParams, SEGMENT_KEYS, Split, TILE_KEYS, Tile, WARP_QUERIES,
    },
    step::Step,
    tiling::{EVERY_KEY, TileCapacity, Tiler, Tiling, head_groups},
    tuning::Tuning,
    upload::Uploader,
};

/// The head sizes that attention.cu has kernels for.
const HEAD_SIZES: [usize; 6] = [32, 64, 96, 128, 256, 512];

/// How many decoding blocks to give each multiprocessor, with each count's name in a tuning table. The first is the
/// default: three fit at once.
pub const DECODING_BLOCKS: [(&str, usize); 3] = [("blocks-3", 3), ("blocks-2", 2), ("blocks-6", 6)];

/// Whether the kernels suit heads of this size, of which so many columns are rotated.
pub fn check_heads(head_dim: usize, rotated: usize, interleaved: bool) -> std::result::Result<(), String> {
    // A thread has eight columns, and its partners must be all its own or all one other thread's.
    let step = if interleaved { 8 } else { 16 };
    if !HEAD_SIZES.contains(&head_dim) {
        Err(format!("GPUs run head sizes {HEAD_SIZES:?}, and this model's is {head_dim}"))
    } else if !rotated.is_multiple_of(step) {
        Err(format!("GPUs rotate a multiple of {step} columns of a head, and this model rotates {rotated}"))
    } else {
        Ok(())
    }
}

/// Whether they suit heads of this size that have a bias by distance.
pub fn check_biased_heads(head_dim: usize) -> std::result::Result<(), String> {
    match head_dim {
        64 => Ok(()),
        _ => Err(format!("GPUs add a relative bias to heads of size 64, and this model's is {head_dim}")),
    }
}

/// One of the kernels of attention.cu, and how it divides its work.
#[derive(Clone, Copy)]
pub struct Variant {
    pub name: &'static str,
    query_warps: u32,
    column_warps: u32,
    stages: u32,
    /// Whether it keeps its queries in shared memory, where another of its shape has them in registers.
    is_lean: bool,
}

impl Variant {
    const DECODE: Self = Self { name: "decode", query_warps: 1, column_warps: 4, stages: 1, is_lean: false };
    /// That of compute capability 7.5, for which there is no `prefill` of head size 128.
    const LEAST_SHARED_BYTES: usize = 64 << 10;

    /// The kernels for prompts that fit in `shared_bytes`. The first is the default, since the others have not been timed.
    pub fn for_prompts(head_dim: usize, shared_bytes: usize) -> Vec<Self> {
        let column_warps = (head_dim as u32).div_ceil(NARROW_HEAD);
        let mut all = vec![Self { name: "prefill", query_warps: 4 / column_warps, column_warps, ..Self::DECODE }];
        if [64, 128].contains(&head_dim) {
            all.push(Self { name: "pipelined", stages: 2, ..all[0] });
            all.push(Self { name: "pipelined_wide", query_warps: 8, stages: 2, ..all[0] });
        }
        if head_dim == 128 && shared_bytes <= Self::LEAST_SHARED_BYTES {
            all[0] = Self { name: "lean", is_lean: true, ..all[0] };
        }
        all.retain(|variant| variant.shared_bytes(head_dim as u32) as usize <= shared_bytes);
        all
    }

    fn shared_bytes(self, head_dim: u32) -> u32 {
        let (keys, queries) = (TILE_KEYS / head_dim.div_ceil(NARROW_HEAD), self.query_warps * WARP_QUERIES);
        let has_queries = self.is_lean || head_dim > NARROW_HEAD || self.stages > 1;
        let rows = 2 * self.stages * keys + if has_queries { queries } else { 0 };
        2 * rows * (head_dim + ROW_PADDING) + if self.column_warps > 1 { 4 * queries * keys } else { 0 }
    }

    fn kernel(self, module: &Module, head_dim: usize) -> Result<Kernel<AttentionParams>> {
        let threads = 32 * self.query_warps * self.column_warps;
        module.kernel(&format!("{}_attention_{head_dim}", self.name), threads, self.shared_bytes(head_dim as u32))
    }
}

/// Each layer's `[block, kv_head, keys then values, BLOCK_SIZE, head_dim]`. Nothing reads what it has not written.
pub struct KvPool {
    layers: Vec<Array<u8>>,
    /// Where kernels look each layer up, so that graphs can be recorded before the pool has its size.
    addresses: Array<u64>,
    block_bytes: usize,
    /// Its place among the pools of its GPU.
    pub(crate) index: usize,
}

impl KvPool {
    /// The bytes of one block of one layer.
    pub(crate) fn block_bytes(heads: HeadShape) -> usize {
        heads.kv_heads * 2 * BLOCK_SIZE * heads.head_dim * heads.element_bytes()
    }

    pub(crate) fn new(
        context: &Arc<Context>,
        uploader: &mut Uploader,
        shape: &AttentionShape,
        index: usize,
    ) -> Result<Self> {
        let (addresses, block_bytes) = (Array::unset(context, shape.layers)?, Self::block_bytes(shape.heads()));
        let mut pool = Self { layers: Vec::new(), addresses, block_bytes, index };
        pool.resize(context, uploader, shape.blocks)?;
        Ok(pool)
    }

    /// What it holds is lost.
    pub(crate) fn resize(&mut self, context: &Arc<Context>, uploader: &mut Uploader, blocks: usize) -> Result<()> {
        self.layers.clear();
        let layers = (0..self.addresses.len()).map(|_| Array::unset(context, blocks * self.block_bytes));
        self.layers = layers.collect::<Result<_>>()?;
        uploader.write(&self.addresses, 0, &self.layers.iter().map(|layer| layer.ptr().address()).collect::<Vec<_>>());
        uploader.flush()
    }
}

/// A tiling, and its copy on the device.
struct Plan {
    tiling: Tiling,
    prefill: Array<Tile>,
    decode: Array<Tile>,
    splits: Array<Split>,
}

impl Plan {
    fn new(context: &Arc<Context>, room: &TileCapacity) -> Result<Self> {
        Ok(Self {
            tiling: Tiling {
                prefill: Vec::with_capacity(room.prefill),
                decode: Vec::with_capacity(room.decode),
                splits: Vec::with_capacity(room.splits),
            },
            prefill: Array::unset(context, room.prefill)?,
            decode: Array::unset(context, room.decode)?,
            splits: Array::unset(context, room.splits)?,
        })
    }

    fn write(&self, uploader: &mut Uploader) {
        uploader.write(&self.prefill, 0, &self.tiling.prefill);
        uploader.write(&self.decode, 0, &self.tiling.decode);
        uploader.write(&self.splits, 0, &self.tiling.splits);
    }
}

/// The tilings of the layers that have one size of window.
struct Window {
    tiler: Tiler,
    /// For every row, and for the rows that the last layer keeps.
    whole: Plan,
    kept: Plan,
}

/// What attention takes from the rest of the back end.
pub struct Resources<'a> {
    pub context: &'a Arc<Context>,
    /// The common kernels, and those for its size of head.
    pub modules: [&'a Module; 2],
    pub limits: &'a Limits,
    pub options: &'a Options,
    pub tuning: &'a Tuning,
    /// Of the memory that it is lent for partial results.
    pub scratch_bytes: usize,
}

pub struct Attention {
    shape: AttentionShape,
    groups: Array<HeadGroup>,
    inverse_frequencies: Array<f32>,
    axes: Array<u32>,
    /// It may be empty.
    bias: Array<f32>,
    /// `[layer, query head]`, in base two. It may be empty.
    sinks: Array<f32>,
    windows: Vec<Window>,
    rotate: Kernel<RotateParams>,
    prefill: Kernel<AttentionParams>,
    decode: Kernel<AttentionParams>,
    merge: Kernel<MergeParams>,
}

/// A pool's format in a tuning table.
pub fn format(heads: HeadShape) -> &'static str {
    if heads.fp8 { "fp8-cache" } else { "16-bit-cache" }
}

fn keys_behind(window: Option<usize>) -> usize {
    window.map_or(EVERY_KEY, |window| EVERY_KEY.min(window - 1))
}

impl Attention {
    pub fn new(resources: Resources<'_>, uploader: &mut Uploader, shape: AttentionShape) -> Result<Self> {
        let Resources { context, modules: [common, own], limits, options, tuning, scratch_bytes } = resources;
        let (head_dim, groups) = (shape.head_dim, head_groups(&shape.groups));
        let pairs = shape.rotation.inverse_frequencies.len();
        check_heads(head_dim, 2 * pairs, shape.rotation.interleaved).map_err(Error::Device)?;

        let fastest = |operation: &str, names: &[&str]| {
            let ranking = tuning.ranking(operation, format(shape.heads()), [head_dim, 1], limits.step_tokens);
            let mut sound = ranking.into_iter().filter(|timing| timing.same_bits);
            sound.find_map(|timing| names.iter().position(|name| *name == timing.variant)).unwrap_or(0)
        };
        let mut variants = Variant::for_prompts(head_dim, context.shared_bytes()?);
        if !shape.options.relative_bias.is_empty() {
            check_biased_heads(head_dim).map_err(Error::Device)?;
            variants = vec![Variant { name: "biased", ..variants[0] }];
        }
        let prefill = variants[fastest("prefill", &variants.iter().map(|it| it.name).collect::<Vec<_>>())];
        let (blocks_name, blocks) = DECODING_BLOCKS[fastest("decode", &DECODING_BLOCKS.map(|(name, _)| name))];
        tracing::debug!("attention runs the variants {} and {blocks_name}", prefill.name);

        let multiprocessors = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let widest = groups.iter().map(|group| group.heads).max().unwrap_or(1);
        let mut windows: Vec<Window> = Vec::new();
        for keys_behind in shape.windows.iter().copied().map(keys_behind) {
            if windows.iter().any(|window| window.tiler.keys_behind == keys_behind) {
                continue;
            }
            let tiler = Tiler {
                tokens: (prefill.query_warps * WARP_QUERIES / widest) as usize,
                shares: if options.split_kv { (blocks * multiprocessors / groups.len()).clamp(4, 256) } else { 0 },
                partials: scratch_bytes / (shape.query_heads() * (head_dim * size_of::<f32>() + size_of::<Mass>())),
                in_order: options.batch_invariant,
                causal: shape.causal,
                keys_behind,
            };
            let room = tiler.room(limits.spans(), limits.step_tokens);
            windows.push(Window { tiler, whole: Plan::new(context, &room)?, kept: Plan::new(context, &room)? });
        }
        let rotate = if head_dim > NARROW_HEAD as usize { "rotate_and_store_wide" } else { "rotate_and_store" };
        let axes: Vec<_> = (0..pairs).map(|pair| shape.options.axis(pair) as u32).collect();
        let bias: Vec<_> =
            shape.options.relative_bias.iter().map(|bias| bias * LOG2_E / shape.base_two_scale()).collect();
        let this = Self {
            axes: uploader.table(context, &axes)?,
            bias: uploader.table(context, &bias)?,
            groups: Array::unset(context, groups.len())?,
            inverse_frequencies: Array::unset(context, pairs)?,
            sinks: uploader
                .table(context, &shape.options.sinks.iter().map(|sink| sink * LOG2_E).collect::<Vec<_>>())?,
            rotate: common.kernel(rotate, ROW_THREADS, 4 * head_dim as u32)?,
            prefill: prefill.kernel(own, head_dim)?,
            decode: Variant::DECODE.kernel(own, head_dim)?,
            merge: own.kernel("merge_splits", MERGE_THREADS, 0)?,
            windows,
            shape,
        };
        uploader.write(&this.groups, 0, &groups);
        uploader.write(&this.inverse_frequencies, 0, &this.shape.rotation.inverse_frequencies);
        uploader.flush()?;
        Ok(this)
    }

    pub fn plan(&mut self, uploader: &mut Uploader, spans: &[Span], step: &Step) {
        for Window { tiler, whole, kept } in &mut self.windows {
            if let Some(rows) = step.bucket {
                let singly = |&span: &Span| {
                    (span.start..span.start + span.count).map(move |start| Span { start, count: 1, ..span })
                };
                tiler.tile(spans.iter().flat_map(singly), &mut whole.tiling);
                tiler.pad(rows, &mut whole.tiling);
            } else {
                tiler.tile(spans.iter().copied(), &mut whole.tiling);
            }
            whole.write(uploader);
            if step.kept.is_some() {
                let outputs =
                    |span: &Span| Span { start: span.start + span.count - span.outputs, count: span.outputs, ..*span };
                tiler.tile(spans.iter().map(outputs), &mut kept.tiling);
                kept.write(uploader);
            }
        }
    }

    /// With no `layer` to store in, it takes only the queries.
    pub fn rotate_and_store(
        &self,
        step: &Step,
        qkv: &Buffer,
        norms: Option<[&Norm<Array<f32>>; 2]>,
        pool: &KvPool,
        layer: Option<usize>,
    ) -> Result<()> {
        let present_heads = self.shape.query_heads() + layer.map_or(0, |_| 2 * self.shape.kv_heads());
        let layer = layer.unwrap_or(0);
        let [query_norm, key_norm] = [0, 1].map(|index| norms.map_or(Ptr::NULL, |norms| norms[index].weight.ptr()));
        let scales = self.shape.kv_scales(layer);
        let params = RotateParams {
            rows: step.row_table.ptr(),
            page_tables: step.page_tables[self.shape.options.table as usize].ptr(),
            inverse_frequencies: self.inverse_frequencies.ptr(),
            axes: self.axes.ptr(),
            qkv: qkv.halves(step.rows),
            pool: pool.addresses.range(layer, 1),
            fp8: self.shape.fp8_scales.is_some().into(),
            key_factor: scales.key.recip(),
            value_factor: scales.value.recip(),
            sequence_pages: step.sequence_pages as u32,
            heads: self.shape.query_heads() as u32,
            kv_heads: self.shape.kv_heads() as u32,
            head_dim: self.shape.head_dim as u32,
            pairs: self.inverse_frequencies.len() as u32,
            interleaved: self.shape.rotation.interleaved.into(),
            value_norm: self.shape.options.value_norm.into(),
            present_heads: present_heads as u32,
            rotation_scale: self.shape.rotation.scale,
            epsilon: norms.map_or(0.0, |norms| norms[0].epsilon),
            query_norm,
            key_norm,
        };
        let lanes = if params.head_dim > NARROW_HEAD { 32 } else { NARROW_HEAD / 8 };
        let threads = params.present_heads * lanes;
        self.rotate.launch([step.rows, threads.div_ceil(ROW_THREADS) as usize], params)
    }

    pub fn attend(
        &self,
        step: &Step,
        qkv: &Buffer,
        (pool, layer): (&KvPool, usize),
        scratch: &Array<u8>,
        out: &Buffer,
    ) -> Result<()> {
        let keys_behind = keys_behind(self.shape.windows[layer]);
        let window = self.windows.iter().find(|window| window.tiler.keys_behind == keys_behind);
        let Window { tiler, whole, kept } = window.expect("every layer's window has its tilings");
        let plan = if step.has_dropped_rows { kept } else { whole };
        let (heads, head_dim, scales) = (self.shape.query_heads(), self.shape.head_dim, self.shape.kv_scales(layer));
        let sums_bytes = tiler.partials * heads * head_dim * size_of::<f32>();
        let params = AttentionParams {
            tiles: plan.prefill.ptr(),
            groups: self.groups.ptr(),
            page_tables: step.page_tables[self.shape.options.table as usize].ptr(),
            qkv: qkv.halves(step.rows),
            pool: pool.addresses.range(layer, 1),
            out: out.halves(step.rows),
            partial_sums: scratch.ptr().cast(),
            partial_masses: scratch.range(sums_bytes, tiler.partials * heads * size_of::<Mass>()).cast(),
            sinks: if self.sinks.is_empty() { Ptr::NULL } else { self.sinks.range(layer * heads, heads) },
            sequence_pages: step.sequence_pages as u32,
            heads: heads as u32,
            kv_heads: self.shape.kv_heads() as u32,
            group_count: self.groups.len() as u32,
            keys_behind: keys_behind as u32,
            bias: self.bias.ptr(),
            fp8: self.shape.fp8_scales.is_some().into(),
            segment_mask: if tiler.in_order { SEGMENT_KEYS - 1 } else { u32::MAX },
            scale: self.shape.base_two_scale() * scales.key,
            value_scale: scales.value,
        };
        self.prefill.launch([plan.tiling.prefill.len() * self.groups.len(), 1], params)?;
        let decode = AttentionParams { tiles: plan.decode.ptr(), ..params };
        self.decode.launch([plan.tiling.decode.len() * self.groups.len(), 1], decode)?;
        let merge = MergeParams {
            splits: plan.splits.ptr(),
            partial_sums: params.partial_sums,
            partial_masses: params.partial_masses,
            sinks: params.sinks,
            out: params.out,
            heads: params.heads,
            head_dim: head_dim as u32,
            value_scale: scales.value,
        };
        self.merge.launch([plan.tiling.splits.len(), heads], merge)
    }
}
