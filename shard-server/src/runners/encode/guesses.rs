//! From the logits at a mask to the tokens that may stand behind it.

/// The `count` likeliest of `targets`, or of all tokens if there are none, each with its probability among all.
pub fn likeliest(logits: &[f32], count: usize, targets: &[u32]) -> Vec<(u32, f32)> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let weight = |logit: f32| f64::from(logit - largest).exp();
    let total: f64 = logits.iter().copied().map(weight).sum();
    let known = 0..logits.len() as u32;
    let mut tokens: Vec<u32> = if targets.is_empty() {
        known.collect()
    } else {
        targets.iter().copied().filter(|it| known.contains(it)).collect()
    };
    let order = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    if count < tokens.len() {
        tokens.select_nth_unstable_by(count, order);
        tokens.truncate(count);
    }
    tokens.sort_unstable_by(order);
    tokens.into_iter().map(|token| (token, (weight(logits[token as usize]) / total) as f32)).collect()
}
