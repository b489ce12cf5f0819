//! bfloat16 weights in 12 bits each, with no loss, which a step that is bound by memory reads a third faster.
//!
//! As an `i16`, such a weight has a sign and at most eight significant bits. So it is nine bits at the top of a word,
//! shifted down by 0 to 7. Three vectors of words hold four of weights. A word has its own weight's nine bits, then
//! four bits of the weight in the fourth vector, and then its own shift.

/// The `i16` in a vector. Only AVX-512 reads this form.
const LANES: usize = 32;

/// Two lines of a panel, which are four vectors, are stored as three.
pub const fn len(weights: usize) -> usize {
    weights / 4 * 3
}

/// A weight's nine bits and its shift, with four zeros between them.
#[inline(always)]
fn word(weight: i16) -> u16 {
    let shift = ((i32::from(weight ^ weight >> 15) << 17 | 1 << 24).leading_zeros()) as u16;
    (weight as u16) << shift & !0x7f | shift
}

#[inline(always)]
pub fn compress(weights: &[i16], words: &mut [i16]) {
    for (weights, words) in weights.chunks_exact(4 * LANES).zip(words.chunks_exact_mut(3 * LANES)) {
        for lane in 0..LANES {
            let last = word(weights[3 * LANES + lane]);
            let pieces = [last >> 12, last >> 8 & 15, last >> 4 & 8 | last & 7];
            for vector in 0..3 {
                words[vector * LANES + lane] = (word(weights[vector * LANES + lane]) | pieces[vector] << 3) as i16;
            }
        }
    }
}

/// What [`compress`] was given at `index`.
pub fn weight(words: &[i16], index: usize) -> i16 {
    let (words, vector) = (&words[index / (4 * LANES) * 3 * LANES + index % LANES..], index / LANES % 4);
    let piece = |vector: usize| words[vector * LANES] >> 3 & 15;
    let word = match vector {
        3 => piece(0) << 12 | piece(1) << 8 | (piece(2) & 8) << 4 | piece(2) & 7,
        _ => words[vector * LANES],
    };
    (word & !0x7f) >> (word & 7)
}
