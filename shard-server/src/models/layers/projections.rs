//! A rank's part of matrices that share an input, whether the checkpoint stores them apart or fused.

use std::ops::Range;

use shardfleet_checkpoint::Projections;

use crate::loader::WeightSlice;

/// Each of `shares` is one matrix's outputs, and those of them that this rank keeps.
pub fn slices(stored: Projections, shares: &[(usize, Range<usize>)], inputs: usize, bias: bool) -> Vec<WeightSlice> {
    let outputs_of = |shares: &[(usize, Range<usize>)]| shares.iter().map(|(outputs, _)| outputs).sum::<usize>();
    let slice = |(place, (outputs, kept)): (usize, &(usize, Range<usize>))| match stored {
        Projections::Separate(names) => WeightSlice::outputs(names[place], [*outputs, inputs], kept.clone(), bias),
        Projections::Fused(name) => {
            let before = outputs_of(&shares[..place]);
            WeightSlice::outputs(name, [outputs_of(shares), inputs], before + kept.start..before + kept.end, bias)
        }
    };
    shares.iter().enumerate().map(slice).collect()
}
