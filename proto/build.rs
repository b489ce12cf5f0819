//! Compiles the `.proto` files with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const PUBLIC: &str = "shardfleet/v1/shardfleet.proto";
const TOKENIZER: &str = "shardfleet/tokenizer/v1/tokenizer.proto";
/// It imports the rest of its package.
const SHARD: &str = "shardfleet/shard/v1/peer.proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=shardfleet");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for (file, descriptors) in [(PUBLIC, "public.bin"), (TOKENIZER, "tokenizer.bin"), (SHARD, "shard.bin")] {
        let mut compiler = protox::Compiler::new(["."])?;
        compiler.include_source_info(true).include_imports(true).open_file(file)?;
        fs::write(out.join(descriptors), compiler.encode_file_descriptor_set())?;
        tonic_prost_build::configure()
            // Ordered maps make a message's meaning independent of hashing.
            .btree_map(".")
            // A picture is copied to every rank, and kept for a failover.
            .bytes(".shardfleet.shard.v1.Tile.pixels")
            // A box would change the crate's released types, and these messages are never held in bulk.
            .enum_attribute(".shardfleet.shard.v1.ShardMessage.kind", "#[allow(clippy::large_enum_variant)]")
            .compile_fds(compiler.file_descriptor_set())?;
    }
    Ok(())
}
