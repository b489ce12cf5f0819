//! Weights on the device, dense or packed, and their way there.

use std::{num::NonZero, sync::Arc, thread};

use shardfleet_backend::{Activation, HostLinear, HostMatrix, HostWeight, Precision, Result};

use crate::{
    ffi::{
        driver::Context,
        memory::{Array, Ptr},
    },
    packing::{self, Format, PANEL},
    params::{Half, NONE, Weights, padded},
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
    Gate,
}

/// A weight `[outputs, columns]`, padded with zeros both ways.
pub struct Matrix {
    bytes: Array<u8>,
    /// Absent for 16-bit weights, which lie row after row.
    pub(crate) format: Option<Format>,
    pub(crate) outputs: usize,
    pub(crate) columns: usize,
    /// The stride of the input, once that is in the order of the columns.
    pub(crate) input_stride: usize,
    /// For each column, the input that it reads, or `NONE`. Absent where they are in order.
    pub(crate) order: Option<Array<u32>>,
    /// Empty, and so null, where there is none.
    pub(crate) bias: Array<f32>,
    pub(crate) epilogue: Epilogue,
}

impl Matrix {
    /// Stacks `parts`, each from the start of a panel, or if they are dense from a multiple of eight rows.
    pub(crate) fn load(
        context: &Arc<Context>,
        uploader: &mut Uploader,
        precision: Precision,
        parts: &[HostLinear<'_>],
        epilogue: Epilogue,
    ) -> Result<Self> {
        let layout_of = |part: &HostLinear<'_>| match part.weight {
            HostWeight::Dense(_) => None,
            HostWeight::Quantized(source) => Some(source.layout().clone()),
        };
        let (layout, inputs) = (layout_of(&parts[0]), padded(parts[0].weight.inputs()));
        assert!(parts.iter().all(|part| layout_of(part) == layout), "stacked weights have one layout");
        // A unit is a row or a panel.
        let (unit_outputs, unit_bytes, alignment) =
            layout.as_ref().map_or((1, 2 * inputs, 8), |layout| (PANEL, packing::panel_bytes(layout), PANEL));
        let share = |part: &HostLinear<'_>| part.weight.outputs().next_multiple_of(alignment);
        let outputs: usize = parts.iter().map(share).sum();
        // A thin product's block reads two panels.
        let units = if layout.is_some() { (outputs / PANEL).next_multiple_of(2) } else { outputs };
        let bytes = Array::zeros(context, units * unit_bytes)?;
        let bias = Array::zeros(context, if parts.iter().any(|part| part.bias.is_some()) { outputs } else { 0 })?;

        let mut first_output = 0;
        for part in parts {
            let units = part.weight.outputs().div_ceil(unit_outputs);
            let target = bytes.range(first_output / unit_outputs * unit_bytes, units * unit_bytes);
            match &part.weight {
                HostWeight::Dense(matrix) => {
                    let matrix = HostMatrix { load_as: precision, ..matrix.clone() };
                    send(uploader, target, (units, unit_bytes), COPIERS, |first, out| {
                        out.chunks_mut(unit_bytes).zip(first..).for_each(|(out, row)| matrix.copy_row(row, out));
                    })?;
                }
                HostWeight::Quantized(source) => {
                    send(uploader, target, (units, unit_bytes), PACKERS, |at, out| packing::pack(*source, at, out))?;
                }
            }
            if let Some(values) = &part.bias {
                send_floats(uploader, &bias, first_output, values)?;
            }
            first_output += share(part);
        }

        let columns = layout.as_ref().map_or(inputs, packing::columns);
        let mut order = None;
        if let Some(layout) = layout.as_ref().filter(|layout| layout.order.is_some()) {
            let sources = (0..layout.columns()).map(|column| layout.input(column).map_or(NONE, |input| input as u32));
            let table = order.insert(Array::unset(context, layout.columns())?);
            uploader.write(table, 0, &sources.collect::<Vec<_>>());
            uploader.flush()?;
        }
        let input_stride = order.as_ref().map_or(inputs, Array::len);
        Ok(Self {
            bytes,
            format: layout.as_ref().map(Format::of),
            outputs,
            columns,
            input_stride,
            order,
            bias,
            epilogue,
        })
    }

    pub(crate) fn weights(&self) -> Weights {
        Weights { bytes: self.bytes.ptr(), outputs: self.outputs as u32, columns: self.columns as u32 }
    }

    pub(crate) fn dense(&self) -> Ptr<Half> {
        assert!(self.format.is_none());
        self.bytes.ptr().cast()
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.bytes.bytes()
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
