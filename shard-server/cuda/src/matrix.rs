//! Weights on the device, dense or packed, and their way there.

use std::{
    num::NonZero,
    ops::Range,
    rc::Rc,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
};

use shardfleet_backend::{
    Activation, BufferKind, Gate, Grid, HostLinear, HostMatrix, HostWeight, Layout, Precision, Quantized, Result,
};

use crate::{
    ffi::{
        cublas_lt::{GemmShape, Scaling},
        driver::Context,
        memory::{Array, Ptr},
    },
    method::Plan,
    packing::{self, Format, PANEL, PackedCodes},
    params::{Gating, Half, NONE, Weights, padded},
    upload::{STAGING_BYTES, Uploader},
};

/// One thread that faults pages in and copies them is several times slower than PCIe. Packing is slower still.
const COPIERS: usize = 4;
const PACKERS: usize = 16;

/// What becomes of a product's sums, after the bias.
#[derive(Clone, Copy, PartialEq)]
pub enum Epilogue {
    Activate(Activation),
    /// The first half of the outputs gates the second.
    Gate(Gate),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Storage {
    /// 16-bit weights, row after row.
    Dense,
    Packed(Format),
    /// FP8 codes, row after row, for the FP8 tensor cores.
    Fp8(Scaling),
}

impl Storage {
    /// Only our own tiles read FP4.
    pub fn is_fp4(self) -> bool {
        matches!(self, Self::Packed(Format { codes: PackedCodes::Fp4, .. }))
    }
}

/// The sizes of a matrix, with its padding.
#[derive(Clone, Copy)]
pub struct Dimensions {
    pub outputs: usize,
    /// The outputs that a product writes, which fit a buffer of the real ones.
    pub written: usize,
    /// The width of the input, padded.
    pub inputs: usize,
    pub columns: usize,
    /// The stride of the input, once that is in the order of the columns.
    pub input_stride: usize,
}

fn layout_of<'a>(part: &HostLinear<'a>) -> Option<&'a Layout> {
    if let HostWeight::Quantized(source) = part.weight { Some(source.layout()) } else { None }
}

/// A part starts a panel, or if it is dense, at a multiple of eight rows.
fn share(part: &HostLinear<'_>, storage: Storage) -> usize {
    part.weight.outputs().next_multiple_of(if storage == Storage::Dense { 8 } else { PANEL })
}

impl Dimensions {
    pub fn of(parts: &[HostLinear<'_>], storage: Storage, epilogue: Epilogue) -> Self {
        let (last, inputs) = (&parts[parts.len() - 1], padded(parts[0].weight.inputs()));
        let outputs = parts.iter().map(|part| share(part, storage)).sum();
        let packed = layout_of(last).filter(|_| matches!(storage, Storage::Packed(_)));
        let spare = if matches!(epilogue, Epilogue::Gate(_)) {
            0
        } else {
            share(last, storage) - padded(last.weight.outputs())
        };
        Self {
            outputs,
            written: outputs - spare,
            inputs,
            columns: packed.map_or(inputs, packing::columns),
            input_stride: packed.filter(|layout| layout.order.is_some()).map_or(inputs, Layout::columns),
        }
    }
}

/// Hands out the memory of matrices. The driver rounds each allocation up by as much as a small expert takes, so a
/// layer's experts share one.
#[derive(Default)]
pub struct Shelf {
    current: Option<(Rc<Array<u8>>, usize)>,
}

impl Shelf {
    /// Zeros, for the first of `remaining` matrices of about this size.
    fn take(
        &mut self,
        context: &Arc<Context>,
        bytes: usize,
        remaining: usize,
    ) -> Result<(Rc<Array<u8>>, Range<usize>)> {
        let aligned = bytes.next_multiple_of(256);
        let (array, used) = match self.current.take() {
            Some((array, used)) if used + bytes <= array.len() => (array, used),
            _ => (Rc::new(Array::zeros(context, (remaining - 1) * aligned + bytes)?), 0),
        };
        self.current = (remaining > 1).then(|| (array.clone(), used + aligned));
        Ok((array, used..used + bytes))
    }
}

/// A weight `[outputs, columns]`, padded with zeros both ways.
pub struct Matrix {
    memory: Rc<Array<u8>>,
    bytes: Range<usize>,
    pub(crate) storage: Storage,
    pub(crate) dimensions: Dimensions,
    /// For each column, the input that it reads, or `NONE`. Absent where they are in order.
    pub(crate) order: Option<Array<u32>>,
    /// Empty, and so null, where there is none.
    pub(crate) bias: Array<f32>,
    /// For the FP8 tensor cores, `[block, output]`.
    pub(crate) scales: Array<f32>,
    pub(crate) epilogue: Epilogue,
    pub(crate) plan: Option<Rc<Plan>>,
    /// Whether it was loaded for [`shardfleet_backend::Usage::Unbatched`].
    pub(crate) is_unbatched: bool,
    /// Its index among the matrices that have slots for adapters.
    pub(crate) adaptable: Option<usize>,
}

impl Matrix {
    /// Stacks `parts`, as the first of `remaining` matrices that may share an allocation.
    pub(crate) fn load(
        (context, uploader, precision): (&Arc<Context>, &mut Uploader, Precision),
        parts: &[HostLinear<'_>],
        (storage, epilogue): (Storage, Epilogue),
        (shelf, remaining): (&mut Shelf, usize),
    ) -> Result<Self> {
        let (layout, dimensions) = (layout_of(&parts[0]), Dimensions::of(parts, storage, epilogue));
        assert!(parts.iter().all(|part| layout_of(part) == layout), "stacked weights have one layout");
        let Dimensions { outputs, columns, .. } = dimensions;
        // A unit is a row or a panel. A thin product's block reads two panels.
        let (unit_outputs, unit_bytes, units) = match (storage, layout) {
            (Storage::Packed(_), Some(layout)) => {
                (PANEL, packing::panel_bytes(layout), (outputs / PANEL).next_multiple_of(2))
            }
            (Storage::Fp8(_), _) => (PANEL, PANEL * columns, outputs / PANEL),
            _ => (1, 2 * columns, outputs),
        };
        let is_fp4 = storage.is_fp4();
        let factors: Vec<AtomicU32> = (0..if is_fp4 { outputs } else { 0 }).map(|_| AtomicU32::default()).collect();
        let (memory, bytes) = shelf.take(context, units * unit_bytes + size_of_val(&*factors), remaining)?;
        let bias = Array::zeros(context, if parts.iter().any(|part| part.bias.is_some()) { outputs } else { 0 })?;
        let scales = Fp8Scales::new(storage, dimensions);

        let mut first_output = 0;
        for part in parts {
            let units = part.weight.outputs().div_ceil(unit_outputs);
            let target = memory.range(bytes.start + first_output / unit_outputs * unit_bytes, units * unit_bytes);
            let sizes = (units, unit_bytes);
            match (&part.weight, storage) {
                (HostWeight::Dense(matrix), _) => {
                    let matrix = HostMatrix { load_as: precision, ..matrix.clone() };
                    send(uploader, target, sizes, COPIERS, |first, out| {
                        out.chunks_mut(unit_bytes).zip(first..).for_each(|(out, row)| matrix.copy_row(row, out));
                    })?;
                }
                (HostWeight::Quantized(source), Storage::Packed(format)) => {
                    let note = |output: usize, grid: Grid| {
                        factors
                            .get(first_output + output)
                            .inspect(|factor| factor.store(grid.scale.to_bits(), Relaxed));
                    };
                    send(uploader, target, sizes, PACKERS, |at, out| packing::pack(*source, format, at, out, note))?;
                }
                (HostWeight::Quantized(source), _) => {
                    send(uploader, target, sizes, PACKERS, |at, out| scales.read(*source, first_output, at, out))?;
                }
            }
            if let Some(values) = &part.bias {
                send_floats(uploader, &bias, first_output, values)?;
            }
            first_output += share(part, storage);
        }

        if is_fp4 {
            let factors: Vec<u32> = factors.into_iter().map(AtomicU32::into_inner).collect();
            uploader.write(&memory, bytes.start + outputs / PANEL * unit_bytes, bytemuck::cast_slice(&factors));
        }
        let mut order = None;
        if let Some(layout) = layout.filter(|layout| layout.order.is_some()) {
            let sources = (0..layout.columns()).map(|column| layout.input(column).map_or(NONE, |input| input as u32));
            let table = order.insert(Array::unset(context, layout.columns())?);
            uploader.write(table, 0, &sources.collect::<Vec<_>>());
        }
        let values = scales.values.into_inner().expect("no packer panicked");
        let scales = Array::unset(context, values.len())?;
        uploader.write(&scales, 0, &values);
        uploader.flush()?;
        Ok(Self {
            memory,
            bytes,
            storage,
            dimensions,
            order,
            bias,
            scales,
            epilogue,
            plan: None,
            is_unbatched: false,
            adaptable: None,
        })
    }

    pub(crate) fn weights(&self) -> Weights {
        let format = if let Storage::Packed(format) = self.storage { Some(format) } else { None };
        Weights {
            bytes: self.memory.range(self.bytes.start, self.bytes.len()),
            outputs: self.dimensions.outputs as u32,
            columns: self.dimensions.columns as u32,
            group_shift: format.map_or(0, |format| format.group_size.ilog2()),
            thin_order: format.is_some_and(|format| format.thin_order).into(),
        }
    }

    pub(crate) fn gating(&self) -> Gating {
        if let Epilogue::Gate(gate) = self.epilogue { gate.into() } else { Gating::default() }
    }

    pub(crate) fn dense(&self) -> Ptr<Half> {
        assert!(self.storage == Storage::Dense);
        self.weights().bytes.cast()
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.bytes.len() + self.scales.bytes()
    }
}

/// Gathers the scales of weights for the FP8 tensor cores, while their codes are read.
struct Fp8Scales {
    /// `[block, output]`.
    values: Mutex<Vec<f32>>,
    outputs: usize,
    /// What cuBLAS multiplies its sums by, and the scales must undo.
    factor: f32,
}

impl Fp8Scales {
    fn new(storage: Storage, Dimensions { outputs, columns, .. }: Dimensions) -> Self {
        let scaling = if let Storage::Fp8(scaling) = storage { Some(scaling) } else { None };
        let blocks = scaling.map_or(0, |scaling| if scaling == Scaling::Blocks { columns / 128 } else { 1 });
        let factor = GemmShape { outputs, inputs: columns, output: BufferKind::Sums, scaling }.factor();
        Self { values: Mutex::new(vec![0.0; blocks * outputs]), outputs, factor }
    }

    /// Fills `out` with the codes of the panels from `first` on, of a part that starts at `first_output`.
    fn read(&self, source: &dyn Quantized, first_output: usize, first: usize, out: &mut [u8]) {
        let layout = source.layout();
        let (mut codes, mut grids) =
            (vec![0; PANEL * layout.columns()], vec![Grid::default(); PANEL * layout.groups()]);
        for (out, start) in out.chunks_mut(PANEL * layout.inputs).zip((first * PANEL..).step_by(PANEL)) {
            source.read(start..start + PANEL, &mut codes, &mut grids);
            for (out, codes) in out.chunks_mut(layout.inputs).zip(codes.chunks(layout.columns())) {
                out.copy_from_slice(&codes[..layout.inputs]);
            }
            let mut values = self.values.lock().expect("no packer panicked");
            for (block, values) in values.chunks_mut(self.outputs).enumerate() {
                for (value, grids) in values[first_output + start..].iter_mut().zip(grids.chunks(layout.groups())) {
                    *value = grids[block].scale / self.factor;
                }
            }
        }
    }
}

/// Writes the one row of `values` into `table` from `first` on, with its padding.
pub fn send_floats(uploader: &mut Uploader, table: &Array<f32>, first: usize, values: &HostMatrix<'_>) -> Result<()> {
    let (values, count) = (HostMatrix { load_as: Precision::F32, ..values.clone() }, padded(values.columns.len()));
    uploader.stream(table.range(first, count).cast(), 4 * count, |bytes| values.copy_row(0, bytes))
}

/// Sends `units` of `unit_bytes`, which up to `threads` threads make with `fill(first unit, bytes)`.
fn send(
    uploader: &mut Uploader,
    target: Ptr<u8>,
    (units, unit_bytes): (usize, usize),
    threads: usize,
    fill: impl Fn(usize, &mut [u8]) + Sync,
) -> Result<()> {
    const LEAST_BYTES_A_THREAD: usize = 64 << 10;
    let threads = threads.min(thread::available_parallelism().map_or(1, NonZero::get));
    let units_a_copy = STAGING_BYTES / unit_bytes;
    for first in (0..units).step_by(units_a_copy) {
        let count = units_a_copy.min(units - first);
        let share = count.div_ceil(threads).max(LEAST_BYTES_A_THREAD / unit_bytes);
        uploader.stream(target.add(first * unit_bytes), count * unit_bytes, |bytes| {
            thread::scope(|scope| {
                let (mut shares, fill) = (bytes.chunks_mut(share * unit_bytes).zip((first..).step_by(share)), &fill);
                let own = shares.next();
                for (bytes, first) in shares {
                    scope.spawn(move || fill(first, bytes));
                }
                own.into_iter().for_each(|(bytes, first)| fill(first, bytes));
            });
        })?;
    }
    Ok(())
}
