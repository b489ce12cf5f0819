//! The KV pool, and the launches that write and read it.

use std::sync::Arc;

use shardfleet_backend::{AttentionShape, BLOCK_SIZE, Error, Limits, Norm, Result, Span};

use crate::{
    buffer::Buffer,
    ffi::{
        driver::{Attribute, Context, Kernel, Module},
        memory::{Array, Ptr},
    },
    params::{
        ATTENTION_THREADS, AttentionParams, HEAD_LANES, Half, HeadGroup, KEY_PADDING, Mass, MergeParams, ROW_THREADS,
        RotateParams, Split, TILE_KEYS, Tile,
    },
    step::Step,
    tiling::{TileCapacity, Tiler, Tiling, head_groups},
    upload::Uploader,
};

/// The head sizes that attention.cu has kernels for.
const HEAD_SIZES: [usize; 4] = [32, 64, 96, 128];

/// More keys than any sequence has, and few enough to add to a position.
const EVERY_KEY: usize = 1 << 30;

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

/// Each layer's `[block, kv_head, keys then values, BLOCK_SIZE, head_dim]`. Nothing reads what it has not written.
pub struct KvPool {
    layers: Vec<Array<Half>>,
    /// Its place among the pools of its GPU.
    pub(crate) index: usize,
}

impl KvPool {
    /// The bytes of one block of one layer.
    pub(crate) fn block_bytes(kv_heads: usize, head_dim: usize) -> usize {
        kv_heads * 2 * BLOCK_SIZE * head_dim * size_of::<Half>()
    }

    pub(crate) fn new(context: &Arc<Context>, shape: &AttentionShape, index: usize) -> Result<Self> {
        let elements = shape.blocks * Self::block_bytes(shape.kv_heads(), shape.head_dim) / size_of::<Half>();
        Ok(Self { layers: (0..shape.layers).map(|_| Array::unset(context, elements)).collect::<Result<_>>()?, index })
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

pub struct Attention {
    shape: AttentionShape,
    tiler: Tiler,
    groups: Array<HeadGroup>,
    group_count: usize,
    inverse_frequencies: Array<f32>,
    /// For every row, and for the rows that the last layer keeps.
    whole: Plan,
    kept: Plan,
    partial_sums: Array<f32>,
    partial_masses: Array<Mass>,
    rotate: Kernel<RotateParams>,
    prefill: Kernel<AttentionParams>,
    decode: Kernel<AttentionParams>,
    merge: Kernel<MergeParams>,
}

impl Attention {
    pub fn new(
        context: &Arc<Context>,
        module: &Module,
        uploader: &mut Uploader,
        shape: AttentionShape,
        limits: &Limits,
        split_kv: bool,
    ) -> Result<Self> {
        let (head_dim, heads, groups) = (shape.head_dim, shape.query_heads(), head_groups(&shape.groups));
        let pairs = shape.rotation.inverse_frequencies.len();
        check_heads(head_dim, 2 * pairs, shape.rotation.interleaved).map_err(Error::Device)?;
        let multiprocessors = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let tiler = Tiler::new(&groups, multiprocessors, split_kv, shape.causal);
        let room = tiler.room(limits.sequences, limits.step_tokens);
        let staged_bytes = 2 * TILE_KEYS * (head_dim as u32 + KEY_PADDING) * size_of::<Half>() as u32;
        let this = Self {
            groups: Array::unset(context, groups.len())?,
            group_count: groups.len(),
            inverse_frequencies: Array::unset(context, pairs)?,
            whole: Plan::new(context, &room)?,
            kept: Plan::new(context, &room)?,
            partial_sums: Array::unset(context, room.partials * heads * head_dim)?,
            partial_masses: Array::unset(context, room.partials * heads)?,
            rotate: module.kernel("rotate_and_store", ROW_THREADS, 4 * head_dim as u32)?,
            prefill: module.kernel(&format!("prefill_attention_{head_dim}"), ATTENTION_THREADS, staged_bytes)?,
            decode: module.kernel(&format!("decode_attention_{head_dim}"), ATTENTION_THREADS, staged_bytes)?,
            merge: module.kernel("merge_splits", ATTENTION_THREADS, 0)?,
            tiler,
            shape,
        };
        uploader.write(&this.groups, 0, &groups);
        uploader.write(&this.inverse_frequencies, 0, &this.shape.rotation.inverse_frequencies);
        uploader.flush()?;
        Ok(this)
    }

    pub fn plan(&mut self, uploader: &mut Uploader, spans: &[Span], step: &Step) {
        if let Some(rows) = step.bucket {
            let singly =
                |&span: &Span| (span.start..span.start + span.count).map(move |start| Span { start, count: 1, ..span });
            self.tiler.tile(spans.iter().flat_map(singly), &mut self.whole.tiling);
            self.tiler.pad(rows, &mut self.whole.tiling);
        } else {
            self.tiler.tile(spans.iter().copied(), &mut self.whole.tiling);
        }
        self.whole.write(uploader);
        if step.kept.is_some() {
            let outputs =
                |span: &Span| Span { start: span.start + span.count - span.outputs, count: span.outputs, ..*span };
            self.tiler.tile(spans.iter().map(outputs), &mut self.kept.tiling);
            self.kept.write(uploader);
        }
    }

    pub fn rotate_and_store(
        &self,
        step: &Step,
        qkv: &Buffer,
        norms: Option<&[Norm<Array<f32>>; 2]>,
        pool: &KvPool,
        layer: usize,
    ) -> Result<()> {
        let [query_norm, key_norm] = [0, 1].map(|index| norms.map_or(Ptr::NULL, |norms| norms[index].weight.ptr()));
        let params = RotateParams {
            rows: step.row_table.ptr(),
            page_tables: step.page_tables.ptr(),
            inverse_frequencies: self.inverse_frequencies.ptr(),
            qkv: qkv.halves(step.rows),
            pages: pool.layers[layer].ptr(),
            sequence_pages: step.sequence_pages as u32,
            heads: self.shape.query_heads() as u32,
            kv_heads: self.shape.kv_heads() as u32,
            head_dim: self.shape.head_dim as u32,
            pairs: self.inverse_frequencies.len() as u32,
            interleaved: self.shape.rotation.interleaved.into(),
            rotation_scale: self.shape.rotation.scale,
            epsilon: norms.map_or(0.0, |norms| norms[0].epsilon),
            query_norm,
            key_norm,
        };
        let threads = (params.heads + 2 * params.kv_heads) * HEAD_LANES;
        self.rotate.launch([step.rows, threads.div_ceil(ROW_THREADS) as usize], params)
    }

    pub fn attend(&self, step: &Step, qkv: &Buffer, pool: &KvPool, layer: usize, out: &Buffer) -> Result<()> {
        let plan = if step.has_dropped_rows { &self.kept } else { &self.whole };
        let (heads, head_dim) = (self.shape.query_heads(), self.shape.head_dim);
        let params = AttentionParams {
            tiles: plan.prefill.ptr(),
            groups: self.groups.ptr(),
            page_tables: step.page_tables.ptr(),
            qkv: qkv.halves(step.rows),
            pages: pool.layers[layer].ptr(),
            out: out.halves(step.rows),
            partial_sums: self.partial_sums.ptr(),
            partial_masses: self.partial_masses.ptr(),
            sequence_pages: step.sequence_pages as u32,
            heads: heads as u32,
            kv_heads: self.shape.kv_heads() as u32,
            group_count: self.group_count as u32,
            keys_behind: self.shape.windows[layer].map_or(EVERY_KEY, |window| EVERY_KEY.min(window - 1)) as u32,
            keys_ahead: if self.shape.causal { 0 } else { EVERY_KEY as u32 },
            scale: self.shape.base_two_scale(),
        };
        self.prefill.launch([plan.tiling.prefill.len() * self.group_count, 1], params)?;
        let decode = AttentionParams { tiles: plan.decode.ptr(), ..params };
        self.decode.launch([plan.tiling.decode.len() * self.group_count, 1], decode)?;
        let merge = MergeParams {
            splits: plan.splits.ptr(),
            partial_sums: params.partial_sums,
            partial_masses: params.partial_masses,
            out: params.out,
            heads: params.heads,
            head_dim: head_dim as u32,
        };
        self.merge.launch([plan.tiling.splits.len(), heads], merge)
    }
}
