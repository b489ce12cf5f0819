//! The noise that an image starts from: what `torch.randn` gives with a CPU generator, on every device.

use std::f32::consts::TAU;

use rand_mt::Mt;

use super::Grid;

/// Torch makes this many normal numbers at a time, from as many uniform ones.
const RUN: usize = 16;

/// The latent of the image of this `index` among those of one seed, as `[token, channel, y, x]`.
pub fn noise(seed: u64, index: usize, channels: usize, grid: Grid) -> Vec<f32> {
    let (width, height) = (2 * grid.columns, 2 * grid.rows);
    let planes = normals(seed, index * channels * height * width, channels * height * width);
    let value = |at: usize| {
        let (token, channel, within) = (at / (4 * channels), at / 4 % channels, at % 4);
        let (y, x) = (token / grid.columns * 2 + within / 2, token % grid.columns * 2 + within % 2);
        planes[(channel * height + y) * width + x]
    };
    (0..planes.len()).map(value).collect()
}

/// Both `skipped` and `count` are whole runs.
fn normals(seed: u64, skipped: usize, count: usize) -> Vec<f32> {
    let mut twister = Mt::new(seed as u32);
    let draws = std::iter::repeat_with(|| twister.next_u32()).skip(skipped).take(count);
    let mut values: Vec<f32> = draws.map(|draw| (draw & 0xff_ffff) as f32 / (1 << 24) as f32).collect();
    for run in values.as_chunks_mut::<RUN>().0 {
        for first in 0..RUN / 2 {
            let (radius, (sine, cosine)) =
                ((-2.0 * (1.0 - run[first]).ln()).sqrt(), (TAU * run[first + RUN / 2]).sin_cos());
            (run[first], run[first + RUN / 2]) = (radius * cosine, radius * sine);
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_the_numbers_of_torch() {
        let found = normals(7, 0, 32);
        assert!(found.iter().zip([-0.8201, 0.3956, 0.8989]).all(|(found, torch)| (found - torch).abs() < 1e-4));
        assert_eq!(normals(7 + (1 << 32), 16, 16), found[16..]);
    }
}
