//! The room that NCCL needs in /dev/shm. Without it NCCL fails late, and says only "system error".

use anyhow::{Result, bail};
use shardfleet_checkpoint::Size;

/// NVIDIA advises 1 GiB for a container, which has up to eight GPUs.
const RANK_BYTES: u64 = 128 << 20;

pub const FIX: &str = "mount a larger /dev/shm (Docker: --shm-size 1g; Kubernetes: an emptyDir with medium: Memory)";

/// What each rank of a GPU group of several needs.
pub fn rank_bytes() -> u64 {
    if std::env::var("NCCL_SHM_DISABLE").is_ok_and(|value| value == "1") { 0 } else { RANK_BYTES }
}

pub fn check(free_bytes: Option<u64>, ranks: usize, rank_bytes: u64) -> Result<()> {
    let (free, needed) = (Size(free_bytes.unwrap_or(0)), Size(ranks as u64 * rank_bytes));
    if ranks > 1 && free.0 < needed.0 {
        bail!(
            "/dev/shm has {free} free, and NCCL needs {needed} for {ranks} GPUs: {FIX}, or set NCCL_SHM_DISABLE=1, \
             which is slower where the GPUs lack peer access"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_default_is_refused_for_a_group() {
        let message = check(Some(64 << 20), 2, RANK_BYTES).unwrap_err().to_string();
        for words in ["64.0 MiB free", "needs 256.0 MiB", "--shm-size 1g", "emptyDir"] {
            assert!(message.contains(words), "{message}");
        }
        assert!(check(None, 2, RANK_BYTES).is_err());
        assert!(check(Some(64 << 20), 1, RANK_BYTES).is_ok());
        assert!(check(Some(1 << 30), 8, RANK_BYTES).is_ok());
    }
}
