//! What the timings share: the shape of an 8B model's heads, a clock on the GPU, and the limit of its memory.

use shardfleet_backend::Result;

use super::bench::PATIENCE;
use crate::{
    Cuda,
    ffi::driver::{Attribute, Event},
};

pub const HEAD_DIM: usize = 128;
pub const GROUP: usize = 4;

/// Seconds for one run of `work`, after one that is not counted.
pub fn time(gpu: &mut Cuda, repeats: usize, mut work: impl FnMut(&mut Cuda) -> Result<()>) -> Result<f64> {
    let (start, end) = (Event::timed(&gpu.context)?, Event::timed(&gpu.context)?);
    work(gpu)?;
    start.record()?;
    (0..repeats).try_for_each(|_| work(gpu))?;
    end.record()?;
    end.wait(PATIENCE, || Ok(()))?;
    Ok(end.seconds_since(&start)? / repeats as f64)
}

/// In bytes a second.
pub fn memory_limit(gpu: &Cuda) -> Result<f64> {
    let kilohertz = gpu.context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
    let bits = gpu.context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
    // Memory moves data on both edges of its clock.
    Ok(2e3 * kilohertz as f64 * bits as f64 / 8.0)
}
