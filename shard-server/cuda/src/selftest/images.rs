//! The operations of a model that makes images, as any device runs them.

use shardfleet_backend::{
    BufferKind::{Operands, Sums},
    Factors, FeatureMap, FullAttention, MOMENT_PARTS, Placement, Result, Window,
};

use super::bench::{Device, Weight, numbers, rms_norm};

pub fn modulation(device: &mut impl Device) -> Result<Vec<Vec<f32>>> {
    const ROWS: usize = 3;
    const WIDTH: usize = 2176;
    let (factors, delta) = (device.filled(0, 1, 3 * WIDTH, Sums)?, device.filled(1, ROWS, WIDTH, Sums)?);
    let (mut sums, mut out) = (device.buffer(ROWS, WIDTH, Sums)?, device.buffer(ROWS, WIDTH, Operands)?);
    device.write_rows(&numbers(2, ROWS * WIDTH), &mut sums)?;
    device.add_gated(&mut sums, &delta, Factors(&factors, 2))?;
    device.modulated_norm(&sums, [Factors(&factors, 1), Factors(&factors, 0)], 1e-6, &mut out)?;
    let mut read = Vec::new();
    device.read_rows(&sums, &mut read)?;

    let (mut qkv, turns) = (device.filled(3, ROWS, 3 * 9 * 128, Operands)?, device.filled(4, ROWS, 128, Sums)?);
    let norms = [rms_norm(device, 5, 128, 1e-6)?, rms_norm(device, 6, 128, 1e-6)?];
    device.norm_and_rotate(&mut qkv, 128, &norms, Some(&turns))?;
    Ok([vec![read], device.read(&out, ROWS)?, device.read(&qkv, ROWS)?].concat())
}

/// Heads of 64 have a bias. No tile divides the rows.
pub fn attend_all(device: &mut impl Device, head_dim: usize, heads: usize, rows: usize) -> Result<Vec<Vec<f32>>> {
    let mut qkv = device.filled(0, rows, 3 * heads * head_dim, Operands)?;
    let mut out = device.buffer(rows, heads * head_dim, Operands)?;
    let table = device.vector(&Weight::new(1, 1, heads * (2 * rows + 1), 1.0).whole())?;
    let (scale, bias) = (1.5 / (head_dim as f32).sqrt(), (head_dim == 64).then_some((&table, rows)));
    device.prepare_attention(rows, head_dim)?;
    device.select_rows(&mut qkv, rows);
    device.attend_all(&qkv, &FullAttention { head_dim, scale, bias }, &mut out)?;
    device.read(&out, rows)
}

pub fn convolution(device: &mut impl Device) -> Result<Vec<Vec<f32>>> {
    let map = FeatureMap { width: 13, height: 11, channels: 24 };
    let (mut values, bias) = (device.zeros(map.values())?, device.vector(&Weight::new(0, 1, 24, 1.0).whole())?);
    let (mut sums, affine) = (device.filled(1, map.pixels(), 24, Sums)?, device.filled(2, 2, 24, Sums)?);
    for (first_pixel, accumulate) in [(0, false), (5, true)] {
        device.select_rows(&mut sums, map.pixels() - first_pixel);
        let placement = Placement { first_pixel, factor: 0.5, bias: accumulate.then_some(&bias), accumulate };
        device.place(&sums, &placement, &mut values)?;
    }
    let mut moments = device.buffer(MOMENT_PARTS, 48, Sums)?;
    device.channel_moments((&values, map), &mut moments)?;
    let mut found = device.read(&moments, MOMENT_PARTS)?;
    for (size, doubled, silu) in [(1, false, false), (3, false, true), (3, true, false)] {
        let pixels = 2..map.pixels() << (2 * usize::from(doubled));
        let mut out = device.buffer(pixels.len(), size * size * 24, Operands)?;
        device.patches((&values, map), &Window { size, doubled, affine: &affine, silu }, pixels.clone(), &mut out)?;
        found.extend(device.read(&out, pixels.len())?);
    }
    Ok(found)
}
