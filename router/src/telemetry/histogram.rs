//! A histogram with fixed buckets, which takes many equal samples at the price of one.

use std::{marker::PhantomData, time::Duration};

const MOST_BUCKETS: usize = 31;

/// Upper bounds, each with its spelling, so that a scrape formats none.
type Bounds = &'static [(f64, &'static str)];

macro_rules! bounds {
    ($($bound:literal)*) => { &[$(($bound, stringify!($bound))),*] };
}

pub(super) trait Scale {
    const BOUNDS: Bounds;
}

#[derive(Clone, Default)]
pub(super) struct Seconds;

impl Scale for Seconds {
    const BOUNDS: Bounds = bounds![
        0.001 0.002 0.003 0.005 0.0075 0.01 0.015 0.02 0.03 0.05 0.075 0.1 0.15 0.2 0.3 0.5 0.75
        1.0 1.5 2.0 3.0 5.0 7.5 10.0 20.0 30.0 60.0 120.0 300.0 600.0
    ];
}

#[derive(Clone, Default)]
pub(super) struct Count;

impl Scale for Count {
    const BOUNDS: Bounds = bounds![
        1.0 2.0 4.0 8.0 16.0 32.0 64.0 128.0 256.0 512.0 1024.0 2048.0 4096.0 8192.0 16384.0 32768.0 65536.0 131072.0
    ];
}

#[derive(Clone, Default)]
pub(super) struct Histogram<S> {
    counts: [u64; MOST_BUCKETS],
    sum: f64,
    scale: PhantomData<S>,
}

/// A histogram as a sink sees it.
#[derive(Clone, Copy)]
pub struct Buckets<'a> {
    /// Inclusive upper bounds, each also as text.
    pub bounds: Bounds,
    /// Not cumulative. There is one more than there are bounds.
    pub counts: &'a [u64],
    pub sum: f64,
}

impl Buckets<'_> {
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }
}

impl<S: Scale> Histogram<S> {
    fn add_value(&mut self, value: f64, times: u64) {
        self.counts[S::BOUNDS.partition_point(|(bound, _)| *bound < value)] += times;
        self.sum += value * times as f64;
    }

    pub fn buckets(&self) -> Buckets<'_> {
        Buckets { bounds: S::BOUNDS, counts: &self.counts[..=S::BOUNDS.len()], sum: self.sum }
    }
}

impl Histogram<Seconds> {
    pub fn add(&mut self, time: Duration) {
        self.add_many(time, 1);
    }

    pub fn add_many(&mut self, time: Duration, times: u64) {
        self.add_value(time.as_secs_f64(), times);
    }
}

impl Histogram<Count> {
    pub fn add(&mut self, count: usize) {
        self.add_value(count as f64, 1);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_bucket_and_those_below_hold_what_is_at_most_its_bound(
            samples in prop::collection::vec((prop_oneof![0..40u64, 0..700_000u64], 1..5u64), 0..40),
        ) {
            let mut histogram = Histogram::<Seconds>::default();
            samples.iter().for_each(|&(millis, times)| histogram.add_many(Duration::from_millis(millis), times));
            let buckets = histogram.buckets();
            for (at, (bound, _)) in buckets.bounds.iter().enumerate() {
                let within = samples.iter().filter(|(millis, _)| Duration::from_millis(*millis).as_secs_f64() <= *bound);
                prop_assert_eq!(buckets.counts[..=at].iter().sum::<u64>(), within.map(|(_, times)| times).sum::<u64>());
            }
            prop_assert_eq!(buckets.count(), samples.iter().map(|(_, times)| times).sum::<u64>());
            let millis: u64 = samples.iter().map(|(millis, times)| millis * times).sum();
            prop_assert!((buckets.sum - millis as f64 / 1e3).abs() < 1e-6);
        }
    }
}
