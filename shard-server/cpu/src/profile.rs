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

/// The calls of one operation.
#[derive(Clone, Debug)]
pub struct Entry {
    pub operation: Operation,
    pub time: Duration,
    calls: Vec<Work>,
}

impl Entry {
    /// Of all its calls, if it is a product or attention.
    pub fn work(&self) -> Option<Work> {
        self.calls.iter().copied().reduce(|sum, call| Work {
            multiply_adds: sum.multiply_adds + call.multiply_adds,
            bytes: sum.bytes + call.bytes,
            ..sum
        })
    }

    /// What its calls would take at the peak rates. Keys that were in a cache can be read faster, and then it is their
    /// real time.
    pub fn least_time(&self, peaks: &Peaks) -> Duration {
        self.calls.iter().map(|&call| peaks.least_time(call)).sum::<Duration>().min(self.time)
    }
}

pub struct Profile {
    /// Each operation is charged the time since the one before it ended.
    last: Instant,
    pub entries: Vec<Entry>,
}

impl Profile {
    pub fn start() -> Self {
        Self { last: Instant::now(), entries: Vec::new() }
    }

    pub fn start_step(&mut self) {
        self.last = Instant::now();
    }

    pub fn record(&mut self, operation: Operation, work: Option<Work>) {
        let index = self.entries.iter().position(|entry| entry.operation == operation).unwrap_or_else(|| {
            self.entries.push(Entry { operation, time: Duration::ZERO, calls: Vec::new() });
            self.entries.len() - 1
        });
        let (entry, now) = (&mut self.entries[index], Instant::now());
        entry.time += now - std::mem::replace(&mut self.last, now);
        entry.calls.extend(work);
    }
}
