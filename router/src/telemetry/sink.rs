//! Where metrics are written to.

use super::histogram::Buckets;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Gauge,
    Counter,
    Histogram,
}

pub type Labels<'a> = &'a [(&'static str, &'a str)];

/// Takes metrics a family at a time. Each sample belongs to the family that was named last.
pub trait Sink {
    fn family(&mut self, name: &'static str, kind: Kind, help: &'static str);
    fn number(&mut self, labels: Labels, value: f64);
    fn histogram(&mut self, labels: Labels, buckets: Buckets);
}
