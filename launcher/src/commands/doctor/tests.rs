use std::io::ErrorKind;

use shardfleet_checkpoint::host::Host;

use super::{
    checks::{self, Diagnosis},
    probe::{self, Cache, Features, Hub, ModelLocation},
};

const MIB: u64 = 1 << 20;

#[track_caller]
fn expect(diagnosis: Diagnosis, level: &str, words: &[&str]) {
    let line = diagnosis.line("check");
    assert!(line.starts_with(level) && !line.contains('\n'), "{line}");
    assert!(words.iter().all(|word| line.contains(word)), "{line}");
}

fn machine() -> Host {
    Host {
        memory_bytes: 8192 * MIB,
        memory_limit: None,
        machine_available_bytes: 8192 * MIB,
        cores: 2,
        cpu_quota: None,
    }
}

#[test]
fn a_processor_without_the_fast_features_is_told_which_it_lacks() {
    let avx2 = Features { x86: true, avx512: false, avx2: true, fma: true, f16c: true };
    expect(checks::processor(Features { avx512: true, ..avx2 }), "ok", &["AVX-512"]);
    expect(checks::processor(avx2), "ok", &["AVX2"]);
    expect(checks::processor(Features { f16c: false, ..avx2 }), "warn", &["no F16C,", "-cpu host"]);
    expect(checks::processor(Features::default()), "warn", &["not x86-64"]);
}

#[test]
fn scarce_cores_are_a_warning() {
    expect(checks::cores(&machine(), 2), "ok", &["2 usable"]);
    expect(checks::cores(&machine(), 3), "warn", &["--num-shard 2"]);
    expect(checks::cores(&Host { cores: 1, cpu_quota: Some(0.5), ..machine() }, 1), "warn", &["0.50", "--cpus"]);
}

#[test]
fn scarce_memory_is_blamed_on_the_limit_only_when_that_is_the_cause() {
    expect(checks::memory(&machine()), "ok", &["8.00 GiB", "no cgroup limit"]);
    let limited = Host { memory_bytes: 500 * MIB, memory_limit: Some(512 * MIB), ..machine() };
    expect(checks::memory(&limited), "warn", &["500.0 MiB", "512.0 MiB", "--memory"]);
    let full = Host { memory_bytes: 50 * MIB, machine_available_bytes: 50 * MIB, ..limited };
    expect(checks::memory(&full), "FAIL", &["stop other programs"]);
}

#[test]
fn shared_memory_fails_only_a_group_that_needs_it() {
    expect(checks::shared_memory(Some(3 * MIB), 3, MIB), "ok", &[]);
    expect(
        checks::shared_memory(Some(2 * MIB), 3, MIB),
        "FAIL",
        &["2.0 MiB free", "need 3.0 MiB", "--shm-size", "emptyDir"],
    );
    expect(checks::shared_memory(None, 2, MIB), "FAIL", &["no /dev/shm"]);
    expect(checks::shared_memory(None, 1, MIB), "warn", &[]);
}

#[test]
fn a_read_only_cache_fails_only_a_start_that_may_download() {
    let cache = |writable, free| Cache { dir: "/cache".into(), writable, free_bytes: Some(free) };
    let read_only = cache(Err(ErrorKind::ReadOnlyFilesystem.into()), 4096 * MIB);
    expect(checks::cache(&read_only, &ModelLocation::ToDownload), "FAIL", &["/cache", "HF_HUB_CACHE"]);
    expect(checks::cache(&read_only, &ModelLocation::Cached), "warn", &[]);
    expect(checks::cache(&cache(Ok(()), MIB), &ModelLocation::NotNamed), "warn", &["1.0 MiB"]);
    expect(checks::cache(&cache(Ok(()), 0), &ModelLocation::NotNamed), "FAIL", &[]);
    expect(checks::cache(&cache(Ok(()), 4096 * MIB), &ModelLocation::NotNamed), "ok", &["4.00 GiB"]);
}

#[test]
fn an_absent_hub_fails_only_a_start_that_may_download() {
    let away = Hub::Fails { reason: "refused".into() };
    expect(checks::hub(&away, &ModelLocation::ToDownload), "FAIL", &["refused", "HF_HUB_OFFLINE"]);
    expect(checks::hub(&away, &ModelLocation::Cached), "warn", &["cached copy"]);
    expect(checks::hub(&Hub::Offline, &ModelLocation::ToDownload), "FAIL", &["not in the cache"]);
    expect(checks::hub(&Hub::Offline, &ModelLocation::NotNamed), "ok", &[]);
    expect(checks::hub(&Hub::Unneeded, &ModelLocation::Invalid("no such folder".into())), "FAIL", &["no such folder"]);
}

#[test]
fn each_reason_for_not_listening_has_its_own_fix() {
    for (fault, fix) in [(ErrorKind::PermissionDenied, "1024"), (ErrorKind::AddrNotAvailable, "--hostname")] {
        expect(checks::port(([127, 0, 0, 1], 80).into(), Err(fault.into())), "FAIL", &["127.0.0.1:80", fix]);
    }
}

#[test]
fn a_port_in_use_is_found() {
    let any = ([127, 0, 0, 1], 0).into();
    expect(checks::port(any, probe::port(any)), "ok", &[]);
    let taken = std::net::TcpListener::bind(any).unwrap();
    let address = taken.local_addr().unwrap();
    expect(checks::port(address, probe::port(address)), "FAIL", &[&address.to_string(), "--port"]);
}

#[test]
fn probing_the_cache_creates_nothing() {
    let dir = tempfile::tempdir().unwrap();
    assert!(probe::cache(&dir.path().join("new/hub")).writable.is_ok());
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    std::fs::write(dir.path().join("file"), "").unwrap();
    assert!(probe::cache(&dir.path().join("file/hub")).writable.is_err());
}
