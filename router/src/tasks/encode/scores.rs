//! From logits to probabilities, and from vectors to those of length 1.

/// From logits to scores.
#[derive(Clone, Copy)]
pub(crate) enum Activation {
    /// A sigmoid where labels are independent, and otherwise a softmax.
    Usual,
    None,
    Sigmoid,
    Softmax,
}

impl Activation {
    pub fn unless(raw: bool) -> Self {
        if raw { Self::None } else { Self::Usual }
    }

    pub(super) fn apply(self, independent: bool, logits: &mut [f32]) {
        match (self, independent) {
            (Self::None, _) => {}
            (Self::Sigmoid, _) | (Self::Usual, true) => logits.iter_mut().for_each(|score| *score = sigmoid(*score)),
            (Self::Softmax, _) | (Self::Usual, false) => softmax(logits),
        }
    }
}

pub(super) fn to_unit_length(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12) as f32;
    vector.iter_mut().for_each(|x| *x /= length);
}

pub(super) fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

pub(super) fn softmax(logits: &mut [f32]) {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    logits.iter_mut().for_each(|x| *x = (*x - most).exp());
    let sum: f32 = logits.iter().sum();
    logits.iter_mut().for_each(|x| *x /= sum);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extreme_rows_give_finite_results() {
        let (mut logits, mut zeros, mut huge) = ([1e30, -1e30, 1e30], [0.0; 3], [3e30, 4e30]);
        softmax(&mut logits);
        to_unit_length(&mut zeros);
        to_unit_length(&mut huge);
        assert_eq!((logits, zeros), ([0.5, 0.0, 0.5], [0.0; 3]));
        assert!((huge[0] - 0.6).abs() < 1e-6 && (huge[1] - 0.8).abs() < 1e-6);
        assert_eq!([-1e30, 0.0, 1e30].map(sigmoid), [0.0, 0.5, 1.0]);
    }
}
