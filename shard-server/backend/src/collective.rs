//! How the ranks of a replica exchange activations.

use crate::Result;

/// Operations that every rank calls in the same order with the same lengths, as in NCCL.
pub trait Collective {
    /// Device memory.
    type Memory: ?Sized;

    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// Replaces `values` with their sum over the ranks. Every rank gets the same bits.
    fn all_reduce(&mut self, values: &mut Self::Memory) -> Result<()>;
    /// Lays each rank's `part` end to end in `whole`. A rank with no use for the whole may pass none on the CPU.
    fn all_gather(&mut self, part: &Self::Memory, whole: Option<&mut Self::Memory>) -> Result<()>;
    /// Copies the bits of `root`'s `values` to every other rank.
    fn broadcast(&mut self, values: &mut Self::Memory, root: usize) -> Result<()>;
}
