//! What the HTTP APIs share.

pub(super) mod body;
pub(super) mod encode;
pub(super) mod image;
pub(super) mod reply;
pub(super) mod skipped;
pub(super) mod structured;
pub(super) mod turns;
