//! Sums over the ranks of a group, in an order that the size of a step cannot change.
//!
//! NCCL chooses its order by the size of the message, so with more than two terms it only moves them, and a kernel of
//! ours adds. A small step gathers every term on every rank. In a large one each rank adds a slice, and they gather those.

use std::{sync::Arc, time::Duration};

use shardfleet_backend::{Collective, Limits, Result, SumTree};

use crate::{
    ffi::{
        driver::{Context, Kernel, Module},
        memory::{Array, Pinned, Ptr},
        nccl::{Floats, Nccl},
    },
    params::{ROW_THREADS, Term, TermsParams, padded},
    upload::Uploader,
};

/// Up to this many floats, a collective's latency costs more than sending every term to every rank.
const MOST_GATHERED: usize = 1 << 16;

/// A tree, and its terms on the device.
struct Order {
    tree: SumTree,
    terms: Array<Term>,
}

pub struct Peers {
    pub nccl: Nccl,
    context: Arc<Context>,
    add_terms: Kernel<TermsParams>,
    /// For one term from each rank. Absent where NCCL's own sum will do.
    of_ranks: Option<Order>,
    of_parts: Option<Order>,
    /// `[subtree, rank, count]`.
    received: Array<f32>,
    /// For [`Self::share`].
    shared: Pinned,
}

impl Peers {
    /// The floats in which a rank receives the others' terms.
    pub fn received_len(limits: &Limits) -> usize {
        let subtrees = limits.sum_tree.as_ref().map_or(1, SumTree::most_subtrees);
        let largest = limits.step_tokens * padded(limits.hidden_size);
        if limits.ranks() * subtrees <= 2 {
            0
        } else {
            subtrees * largest.max(limits.ranks() * largest.min(MOST_GATHERED))
        }
    }

    pub fn new(
        nccl: Nccl,
        (context, module, uploader): (&Arc<Context>, &Module, &mut Uploader),
        limits: &Limits,
        batch_invariant: bool,
    ) -> Result<Self> {
        let mut order = |tree: Option<SumTree>| -> Result<Option<Order>> {
            // Two terms have one sum.
            let Some(tree) = tree.filter(|tree| tree.terms().len() > 2) else { return Ok(None) };
            let term = |term: &shardfleet_backend::Term| Term {
                slot: (term.subtree * limits.ranks() + term.rank) as u32,
                additions: term.additions as u32,
            };
            let terms = Array::unset(context, tree.terms().len())?;
            uploader.write(&terms, 0, &tree.terms().iter().map(term).collect::<Vec<_>>());
            uploader.flush()?;
            Ok(Some(Order { tree, terms }))
        };
        Ok(Self {
            of_ranks: order(batch_invariant.then(|| SumTree::of_ranks(limits.ranks())))?,
            of_parts: order(limits.sum_tree.clone())?,
            add_terms: module.kernel("add_terms", ROW_THREADS, 0)?,
            shared: Pinned::new(context, size_of::<u32>() * limits.sequences)?,
            received: Array::unset(context, Self::received_len(limits))?,
            context: context.clone(),
            nccl,
        })
    }

    /// Replaces `values` with their sum over the ranks.
    pub fn all_reduce(&mut self, values: Floats) -> Result<()> {
        self.sum(false, values.count, |_| values.start)
    }

    /// Replaces the first of this rank's `subtrees`, each of `count` floats, with the sum over the parts.
    pub fn all_reduce_subtrees(&mut self, count: usize, subtrees: impl Fn(usize) -> Ptr<f32>) -> Result<()> {
        self.sum(true, count, subtrees)
    }

    fn sum(&mut self, in_parts: bool, count: usize, own: impl Fn(usize) -> Ptr<f32>) -> Result<()> {
        let Self { nccl, received, .. } = self;
        let Some(Order { tree, terms }) = (if in_parts { &self.of_parts } else { &self.of_ranks }) else {
            return nccl.all_reduce(&mut Floats { start: own(0), count });
        };
        let (rank, size, subtrees) = (nccl.rank(), nccl.size(), tree.subtrees(nccl.rank()));
        let add = |first: usize, count: usize| {
            let (out, term_count) = (own(0).add(first), terms.len() as u32);
            let params =
                TermsParams { terms: terms.ptr(), received: received.ptr(), out, count: count as u64, term_count };
            self.add_terms.launch([count.div_ceil(4 * ROW_THREADS as usize), 1], params)
        };
        let room = |slot: usize, count: usize| Floats { start: received.range(slot * count, count), count };

        let slice = if count > MOST_GATHERED { count / size / 4 * 4 } else { 0 };
        if slice > 0 {
            let slice_of = |subtree: usize, peer: usize| Floats { start: own(subtree).add(peer * slice), count: slice };
            let sent = (0..size).flat_map(|peer| (0..subtrees).map(move |subtree| (peer, subtree)));
            let expected = tree.terms().iter().map(|term| (term.rank, room(term.subtree * size + term.rank, slice)));
            nccl.exchange(sent.map(|(peer, subtree)| (peer, slice_of(subtree, peer))), expected)?;
            add(rank * slice, slice)?;
            nccl.all_gather(&slice_of(0, rank), Some(&mut Floats { start: own(0), count: size * slice }))?;
        }
        let (first, rest) = (size * slice, count - size * slice);
        for subtree in (0..tree.most_subtrees()).filter(|_| rest > 0) {
            // A rank with fewer subtrees fills its place with one that no term reads.
            let part = Floats { start: own(subtree.min(subtrees - 1)).add(first), count: rest };
            nccl.all_gather(&part, Some(&mut room(subtree, size * rest)))?;
        }
        add(first, rest)
    }

    /// Gives every rank the `words` of rank 0, by way of `room` on the device.
    pub fn share(&mut self, words: &mut [u32], room: Ptr<u32>, patience: Duration) -> Result<()> {
        let (count, bytes): (_, &mut [u8]) = (words.len(), bytemuck::cast_slice_mut(words));
        let is_root = self.nccl.rank() == 0;
        if is_root {
            let host = self.shared.contents(patience, || self.nccl.check_health());
            host.map_err(|error| self.nccl.blame(error, patience))?[..bytes.len()].copy_from_slice(bytes);
            self.shared.send(room.cast(), bytes.len())?;
        }
        self.nccl.broadcast(&mut Floats { start: room.cast(), count }, 0)?;
        if !is_root {
            self.shared.fetch(room, count)?;
            let host = self.shared.contents(patience, || self.nccl.check_health());
            bytes.copy_from_slice(&host.map_err(|error| self.nccl.blame(error, patience))?[..4 * count]);
        }
        Ok(())
    }

    /// The least of every rank's `value`.
    pub fn least(&mut self, value: u32, patience: Duration) -> Result<u32> {
        let (rank, size) = (self.nccl.rank(), self.nccl.size());
        let (all, mut host) = (Array::<f32>::unset(&self.context, size)?, Pinned::new(&self.context, 4 * size)?);
        host.contents(patience, || Ok(()))?[..4].copy_from_slice(&value.to_ne_bytes());
        host.send(all.range(rank, 1).cast(), 4)?;
        let own = Floats { start: all.range(rank, 1), count: 1 };
        self.nccl.all_gather(&own, Some(&mut Floats { start: all.ptr(), count: size }))?;
        host.fetch(all.ptr(), size)?;
        let bytes =
            host.contents(patience, || self.nccl.check_health()).map_err(|error| self.nccl.blame(error, patience))?;
        Ok(bytemuck::cast_slice::<u8, u32>(bytes).iter().copied().fold(value, u32::min))
    }
}
