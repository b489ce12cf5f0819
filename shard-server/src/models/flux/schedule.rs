//! The schedule of flow matching: how much of the latent is noise before each step.

use shardfleet_checkpoint::Shift;

/// One for each step, from 1 down, and then 0.
pub fn sigmas(shift: Shift, steps: usize, image_tokens: usize) -> Vec<f32> {
    let shift = match shift {
        Shift::Fixed(shift) => f64::from(shift),
        Shift::Dynamic(points) => {
            let [(x0, y0), (x1, y1)] = points.map(|(tokens, value)| (tokens as f64, f64::from(value)));
            (y0 + (image_tokens as f64 - x0) * (y1 - y0) / (x1 - x0)).exp()
        }
    };
    let even = (0..=steps).rev().map(|left| left as f64 / steps as f64);
    even.map(|sigma| (shift * sigma / (1.0 + (shift - 1.0) * sigma)) as f32).collect()
}
