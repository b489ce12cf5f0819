//! T5's buckets of distances between tokens, which MPNet has too.

/// For a key's position less its query's. Half of the buckets are for keys ahead. Half of each half is exact, and the
/// rest grow in a geometric series up to `max_distance`.
pub fn bucket(buckets: usize, max_distance: usize, distance: isize) -> usize {
    let (half, exact, size) = (buckets / 2, buckets / 4, distance.unsigned_abs());
    let share = (size as f32 / exact as f32).ln() / (max_distance as f64 / exact as f64).ln() as f32;
    let within = if size < exact { size } else { (exact + (share * (half - exact) as f32) as usize).min(half - 1) };
    within + if distance > 0 { half } else { 0 }
}
