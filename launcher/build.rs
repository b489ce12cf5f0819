//! Finds the commit for `--version`. Only this crate reads it, so a commit rebuilds no other.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=SHARDFLEET_COMMIT");
    let given = env::var("SHARDFLEET_COMMIT").ok().filter(|commit| !commit.trim().is_empty());
    let commit = given.or_else(checked_out_commit);
    let shown = commit.map_or("unknown commit".to_owned(), |commit| commit.trim().chars().take(12).collect());
    println!("cargo::rustc-env=BUILT_FROM={shown}");
}

fn checked_out_commit() -> Option<String> {
    // Sources without a repository of their own may lie inside someone else's.
    if !Path::new("../.git").exists() {
        return None;
    }
    let branch = git(&["symbolic-ref", "--quiet", "HEAD"]);
    for name in ["HEAD", "logs/HEAD"].into_iter().chain(branch.as_deref()) {
        // A packed branch has no file, and cargo takes a missing file for a change on every build.
        if let Some(path) = git(&["rev-parse", "--git-path", name]).filter(|path| Path::new(path).exists()) {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    git(&["rev-parse", "HEAD"])
}

fn git(args: &[&str]) -> Option<String> {
    let output = Command::new("git").args(args).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}
