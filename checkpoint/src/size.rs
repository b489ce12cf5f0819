//! Byte counts as people read them.

use std::fmt;

/// Displays a number of bytes in binary units, such as `1.50 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scaled = |shift: u32| self.0 as f64 / f64::from(1u32 << shift);
        f.pad(&match self.0.checked_ilog2().unwrap_or(0) {
            0..10 => format!("{} B", self.0),
            10..20 => format!("{:.1} KiB", scaled(10)),
            20..30 => format!("{:.1} MiB", scaled(20)),
            _ => format!("{:.2} GiB", scaled(30)),
        })
    }
}
