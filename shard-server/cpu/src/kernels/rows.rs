//! Operations on whole rows: looking them up in tables, and pooling them.

use shardfleet_backend::{Pooling, Span};

use super::pool::{Disjoint, Pool};
use crate::buffer::Buffer;

/// Calls `job(index, row)` for each row of `buffer`, with its padding.
pub fn for_each_row(pool: &mut Pool, buffer: &mut Buffer, job: impl Fn(usize, &mut [f32]) + Sync) {
    let (rows, stride) = (buffer.rows(), buffer.stride());
    let values = Disjoint::new(buffer.values_mut());
    // SAFETY: each row belongs to one task.
    pool.run_rows(rows, |rows| rows.for_each(|row| job(row, unsafe { values.part(row * stride, stride) })));
}

/// Makes one row of `out` from the rows of each span.
pub fn pool_spans(input: &Buffer, spans: &[Span], pooling: Pooling, out: &mut Buffer) {
    out.set_rows(spans.len());
    let mut first = 0;
    for (index, span) in spans.iter().enumerate() {
        let (out, rest) = (out.row_mut(index), (first + 1..first + span.count).map(|row| input.row(row)));
        out.copy_from_slice(input.row(if pooling == Pooling::Last { first + span.count - 1 } else { first }));
        match pooling {
            Pooling::First | Pooling::Last => {}
            Pooling::Max => rest.for_each(|row| out.iter_mut().zip(row).for_each(|(out, x)| *out = out.max(*x))),
            Pooling::Mean => {
                rest.for_each(|row| out.iter_mut().zip(row).for_each(|(out, x)| *out += x));
                out.iter_mut().for_each(|out| *out /= span.count as f32);
            }
        }
        first += span.count;
    }
}
