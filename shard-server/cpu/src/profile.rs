//! Where the time of a step goes, by operation, beside the least that this machine could take.

use std::time::{Duration, Instant};

use crate::kernels::peak::{Peaks, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Embed,
    Norm,
    Scale,
    Product { inputs: usize, outputs: usize },
    Experts,
    Recur,
    RotateAndStore,
    Patches,
    Copy,
    Attend,
    Sample,
}

/// The calls of one operation, added up.
#[derive(Clone, Debug)]
pub struct Entry {
    pub operation: Operation,
    pub calls: usize,
    pub time: Duration,
    pub multiply_adds: usize,
    pub bytes: usize,
    /// For each call, the longer of its reading and its arithmetic at their peaks.
    pub least_time: Duration,
}

pub struct Profile {
    peaks: Peaks,
    /// Each operation is charged the time since the one before it ended.
    last: Instant,
    pub entries: Vec<Entry>,
}

impl Profile {
    pub fn new(peaks: Peaks) -> Self {
        Self { peaks, last: Instant::now(), entries: Vec::new() }
    }

    pub fn start_step(&mut self) {
        self.last = Instant::now();
    }

    pub fn record(&mut self, operation: Operation, work: Option<Work>) {
        let index = self.entries.iter().position(|entry| entry.operation == operation).unwrap_or_else(|| {
            let (time, least_time) = Default::default();
            self.entries.push(Entry { operation, calls: 0, time, multiply_adds: 0, bytes: 0, least_time });
            self.entries.len() - 1
        });
        let (entry, now) = (&mut self.entries[index], Instant::now());
        entry.calls += 1;
        entry.time += now - std::mem::replace(&mut self.last, now);
        if let Some(Work { arithmetic, multiply_adds, bytes }) = work {
            entry.multiply_adds += multiply_adds;
            entry.bytes += bytes;
            let multiplying = multiply_adds as f64 / self.peaks.multiply_adds(arithmetic);
            entry.least_time += Duration::from_secs_f64(multiplying.max(bytes as f64 / self.peaks.bytes));
        }
    }
}
