//! Numbers as people type and read them.

/// Parses a rate or a length of time.
pub fn positive(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|value| (0.001..=1e6).contains(value)).ok_or("give a number from 0.001 to 1000000")
}

/// Three significant digits, or all that come before the point.
pub fn rounded(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
    let text = format!("{value:.decimals$}");
    if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}
