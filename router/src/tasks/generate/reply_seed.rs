//! The one source of chance in a reply, so that it can be made again.

use ring::digest::{Context, SHA256};

use crate::clock::unix_seconds;

/// All that a reply has by chance: its ids, its time, and its sampling seed if the client gave none.
#[derive(Clone, Copy)]
pub(crate) struct ReplySeed {
    pub(super) nonce: u128,
    /// In seconds since 1970.
    pub created: u64,
}

impl ReplySeed {
    pub(super) fn random() -> Self {
        Self { nonce: rand::random(), created: unix_seconds() }
    }

    /// A random number, the same whenever it is asked for with this `purpose` and `index`.
    pub fn draw(&self, purpose: &str, index: usize) -> u128 {
        digest(&[&self.nonce.to_le_bytes(), &(index as u64).to_le_bytes(), purpose.as_bytes()])
    }

    /// Tells a mistake from the right `value`. It differs for each reply, so that it says nothing about the value.
    pub(super) fn check(&self, value: &[u8]) -> u32 {
        digest(&[&self.nonce.to_le_bytes(), value]) as u32
    }
}

pub(super) fn digest(parts: &[&[u8]]) -> u128 {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    u128::from_le_bytes(context.finish().as_ref().as_chunks().0[0])
}
