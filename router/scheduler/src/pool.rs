//! A pool of blocks and its prefix cache. The window pool and the state pool are pools like the KV pool.
//!
//! A block is held by one or more tables, or idle (held by none, but still findable by its digest), or blank.
//! The cache has at most one entry for each block, so the pool bounds it. Every operation is O(1) for each block.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use crate::{BlockId, Placeholder, Token};

/// Stands for a full block of tokens and everything before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Digest(u64, u64);

/// Makes digests with a secret key, so that a client cannot craft a prompt that collides with another's.
#[derive(Default)]
pub(crate) struct Digester(RandomState);

impl Digester {
    /// Extends `digests` to cover every full block of `tokens`.
    pub fn extend(
        &self,
        digests: &mut Vec<Digest>,
        salt: &str,
        (tokens, placeholders): (&[Token], &[Placeholder]),
        block_size: usize,
    ) {
        for block in tokens[digests.len() * block_size..].chunks_exact(block_size) {
            let (before, first) = (digests.last().ok_or(salt), digests.len() * block_size);
            // Each later block follows from the one in which a placeholder starts.
            let [from, to] = [first, first + block_size].map(|at| placeholders.partition_point(|it| it.start < at));
            let half = |lane: u8| self.0.hash_one((lane, before, block, &placeholders[from..to]));
            digests.push(Digest(half(0), half(1)));
        }
    }
}

/// The blocks of one sequence, in order. It cannot be cloned, so they are released exactly once.
#[derive(Debug)]
#[must_use]
pub(crate) struct BlockTable(Vec<BlockId>);

impl BlockTable {
    pub fn blocks(&self) -> &[BlockId] {
        &self.0
    }
}

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    digest: Option<Digest>,
    /// Its neighbours in the idle list.
    older: Option<BlockId>,
    newer: Option<BlockId>,
}

pub(crate) struct Pool {
    blocks: Vec<Block>,
    /// A stack, so that a lightly used server keeps touching the same pages.
    blank: Vec<BlockId>,
    oldest_idle: Option<BlockId>,
    newest_idle: Option<BlockId>,
    idle: usize,
    cache: HashMap<Digest, BlockId>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self {
            blocks: vec![Block::default(); size],
            blank: (0..size as u32).rev().map(BlockId).collect(),
            oldest_idle: None,
            newest_idle: None,
            idle: 0,
            cache: HashMap::new(),
        }
    }

    /// Blocks that no table holds.
    pub fn available(&self) -> usize {
        self.blank.len() + self.idle
    }

    pub fn held(&self) -> usize {
        self.blocks.len() - self.available()
    }

    /// The cached blocks for as many of the leading `digests` as there are.
    pub fn lookup(&self, digests: &[Digest]) -> Vec<BlockId> {
        digests.iter().map_while(|digest| self.cache.get(digest).copied()).collect()
    }

    /// By how much a table of `length` blocks that starts with `cached` would lower [`Self::available`].
    pub fn cost(&self, cached: &[BlockId], length: usize) -> usize {
        length - cached.iter().filter(|id| self.blocks[id.0 as usize].holders > 0).count()
    }

    /// A table that starts with the result of a [`Self::lookup`].
    pub fn adopt(&mut self, cached: Vec<BlockId>) -> BlockTable {
        cached.iter().for_each(|&id| self.hold(id));
        BlockTable(cached)
    }

    /// Grows `table` to at least `length` blocks.
    pub fn grow(&mut self, table: &mut BlockTable, length: usize) {
        while table.0.len() < length {
            table.0.push(self.take());
        }
    }

    pub fn find(&self, digest: &Digest) -> Option<BlockId> {
        self.cache.get(digest).copied()
    }

    /// Holds a cached block once more.
    pub fn hold(&mut self, id: BlockId) {
        if self.block(id).holders == 0 {
            self.unlink(id);
        }
        self.block(id).holders += 1;
    }

    /// Holds a blank block, or once there is none, evicts the longest idle one.
    pub fn take(&mut self) -> BlockId {
        let id = self.blank.pop().unwrap_or_else(|| self.evict());
        self.block(id).holders = 1;
        id
    }

    /// Makes a full block findable. If another already has these tokens, this one stays private.
    pub fn publish(&mut self, id: BlockId, digest: Digest) {
        if *self.cache.entry(digest).or_insert(id) == id {
            self.block(id).digest = Some(digest);
        }
    }

    pub fn release(&mut self, table: BlockTable) {
        // Last block first: a block is useless without those before it, so it should be evicted before them.
        table.0.into_iter().rev().for_each(|id| self.let_go(id));
    }

    /// Ends one hold on a block.
    pub fn let_go(&mut self, id: BlockId) {
        let block = self.block(id);
        block.holders -= 1;
        match (block.holders, block.digest) {
            (0, Some(_)) => self.link(id),
            (0, None) => self.blank.push(id),
            _ => {}
        }
    }

    /// Makes a block the next to be evicted, if it is idle.
    pub fn demote(&mut self, id: BlockId) {
        let Block { holders: 0, digest: Some(_), .. } = self.block(id) else { return };
        self.unlink(id);
        let newer = self.oldest_idle.replace(id);
        self.block(id).newer = newer;
        match newer {
            Some(newer) => self.block(newer).older = Some(id),
            None => self.newest_idle = Some(id),
        }
        self.idle += 1;
    }

    fn evict(&mut self) -> BlockId {
        let id = self.oldest_idle.expect("room was checked before growing a table");
        self.unlink(id);
        let digest = self.block(id).digest.take().expect("an idle block is cached");
        self.cache.remove(&digest);
        id
    }

    fn link(&mut self, id: BlockId) {
        let older = self.newest_idle.replace(id);
        self.block(id).older = older;
        match older {
            Some(older) => self.block(older).newer = Some(id),
            None => self.oldest_idle = Some(id),
        }
        self.idle += 1;
    }

    fn unlink(&mut self, id: BlockId) {
        let block = self.block(id);
        let (older, newer) = (block.older.take(), block.newer.take());
        match older {
            Some(older) => self.block(older).newer = newer,
            None => self.oldest_idle = newer,
        }
        match newer {
            Some(newer) => self.block(newer).older = older,
            None => self.newest_idle = older,
        }
        self.idle -= 1;
    }

    fn block(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digests(digester: &Digester, tokens: &[Token]) -> Vec<Digest> {
        let mut digests = Vec::new();
        digester.extend(&mut digests, "", (tokens, &[]), 2);
        digests
    }

    fn compute_and_release(pool: &mut Pool, digests: &[Digest]) {
        let mut table = pool.adopt(pool.lookup(digests));
        pool.grow(&mut table, digests.len());
        table.blocks().iter().zip(digests).for_each(|(&id, &digest)| pool.publish(id, digest));
        pool.release(table);
    }

    #[test]
    fn equal_tokens_after_different_prefixes_differ() {
        let digester = Digester::default();
        let (a, b) = (digests(&digester, &[1, 2, 5, 6, 7]), digests(&digester, &[3, 4, 5, 6]));
        assert_eq!(a.len(), 2);
        assert_ne!(a[1], b[1]);
    }

    #[test]
    fn the_least_recently_used_prefix_loses_its_tail_first() {
        let digester = Digester::default();
        let [a, b, c] = [&[1, 2, 3, 4][..], &[5, 6, 7, 8], &[9, 9]].map(|tokens| digests(&digester, tokens));
        let mut pool = Pool::new(4);
        for prefix in [&a, &b, &a, &c] {
            compute_and_release(&mut pool, prefix);
        }
        assert_eq!([&a, &b, &c].map(|prefix| pool.lookup(prefix).len()), [2, 1, 1]);
        assert_eq!((pool.available(), pool.cache.len()), (4, 4));
    }
}
