//! What happens to requests when shards start, crash, freeze or change hands.

use std::time::Duration;

use serde_json::json;
use shardfleet_proto::shard::Step;
use tempfile::TempDir;

use crate::{
    Server, eventually, outcome,
    shards::{POISON, Shards},
};

#[tokio::test]
async fn nothing_is_served_before_the_probe_has_generated() {
    let dir = TempDir::new().unwrap();
    let shards = Shards::start(dir.path(), 2, None).await;
    shards.stall_at(0);
    let server = Server::start(shards, dir, |_| {}).await;
    eventually(async || server.shards.world().ranks[0].next_step > 0).await;
    assert_eq!(server.get("/health").await.status(), 503);
    assert_eq!(server.get("/livez").await.status(), 200);
    assert_eq!(server.stream("hello", 4).await.status(), 503);

    server.shards.resume();
    assert_eq!(server.model.ready().await.unwrap().size, 2);
    assert_eq!(server.get("/health").await.status(), 200);
    assert_eq!(server.model.tokens_served(), 0);
    assert_eq!(
        server.replica().await["shards"][1],
        json!({"rank": 1, "address": server.shards.addresses[1].to_string()})
    );
}

#[tokio::test]
async fn a_stream_continues_unchanged_after_a_crash_and_new_requests_wait() {
    let server = Server::ready(2).await;
    let undisturbed = outcome(server.stream("hello", 30).await).await.unwrap();
    server.shards.stall_at(14);
    let stream = server.stream("hello", 30).await;
    server.until_served(30 + 10).await;

    server.shards.world().up = false;
    server.shards.world().crash();
    server.until(json!({"state": "restarting", "queued": 1, "running": 0, "kv_blocks_used": 0})).await;
    assert_eq!(server.get("/health").await.status(), 503);
    let late = server.stream("hello", 30).await;

    server.shards.resume();
    server.shards.world().up = true;
    assert_eq!(outcome(stream).await.unwrap(), undisturbed);
    assert_eq!(outcome(late).await.unwrap(), undisturbed);
    server.until(json!({"state": "ready", "restarts": 1, "kv_blocks_used": 0})).await;
}

#[tokio::test]
async fn a_crash_is_noticed_while_idle() {
    let server = Server::ready(1).await;
    server.shards.world().up = false;
    server.shards.world().crash();
    eventually(async || !server.model.is_ready()).await;
}

#[tokio::test]
async fn requests_fail_when_the_group_stays_away() {
    let server = Server::ready_with(1, |spec| spec.restart_timeout = Duration::from_millis(50)).await;
    server.shards.stall_at(8);
    let stream = server.stream("hello", 30).await;
    server.shards.world().up = false;
    server.shards.world().crash();
    assert!(outcome(stream).await.unwrap_err().contains("--restart-timeout"));
    assert_eq!(server.stream("hello", 2).await.status(), 503);

    server.shards.world().up = true;
    server.until(json!({"state": "ready", "queued": 0})).await;
    assert!(outcome(server.stream("hello", 2).await).await.is_ok());
}

#[tokio::test]
async fn a_stream_never_continues_on_another_model() {
    let server = Server::ready(1).await;
    server.shards.stall_at(8);
    let stream = server.stream("hello", 30).await;
    server.shards.world().group.fingerprint = "other".into();
    server.shards.world().crash();
    assert!(outcome(stream).await.unwrap_err().contains("another model"));
}

#[tokio::test]
async fn a_poison_request_fails_and_its_neighbours_do_not() {
    let server = Server::ready(2).await;
    let undisturbed = outcome(server.stream("hello", 60).await).await.unwrap();
    server.shards.stall_at(8);
    let innocent = server.stream("hello", 60).await;
    server.until_served(60 + 4).await;
    let poison = server.stream(&format!("hello{POISON}"), 5).await;
    server.shards.resume();
    assert!(outcome(poison).await.unwrap_err().contains("crashed"));
    assert_eq!(outcome(innocent).await.unwrap(), undisturbed);
    assert_eq!(server.shards.world().crashes, 4);
}

#[tokio::test]
async fn a_frozen_rank_misses_a_deadline_that_scales_with_the_step() {
    let server = Server::ready_with(2, |spec| spec.step_timeout = Duration::from_millis(125)).await;
    let prompt = "x".repeat(32);
    let undisturbed = outcome(server.stream(&prompt, 9).await).await.unwrap();
    let deadlines: Vec<_> = server.shards.world().ranks[0].steps[2..4].iter().map(|step| step.deadline_ms).collect();
    assert_eq!(deadlines, [125 + 10_000 * 32 / 1024, 125 + 10_000 / 1024]);

    server.shards.stall_at(35);
    let stream = server.stream(&prompt, 9).await;
    server.until_served(9 + 4).await;
    server.shards.world().up = false;
    server.until(json!({"state": "restarting"})).await;
    assert!(server.replica().await["cause"].as_str().unwrap().contains("ranks [1] did not answer"));
    server.shards.resume();
    server.shards.world().up = true;
    assert_eq!(outcome(stream).await.unwrap(), undisturbed);
}

#[tokio::test]
async fn steps_that_a_dead_router_sent_to_one_rank_reach_the_others() {
    let dir = TempDir::new().unwrap();
    let shards = Shards::start(dir.path(), 3, None).await;
    for (rank, received) in shards.world().ranks.iter_mut().zip([3, 5, 4]) {
        (0..received).for_each(|id| _ = rank.run(Step { id, deadline_ms: 77, ..Default::default() }));
    }
    let server = Server::start(shards, dir, |_| {}).await;
    server.model.ready().await.unwrap();
    for rank in &server.shards.world().ranks {
        assert_eq!(rank.steps.iter().filter(|step| step.deadline_ms == 77).count(), 5);
        assert_eq!(rank.steps.iter().filter(|step| step.reset).map(|step| step.id).collect::<Vec<_>>(), [5]);
    }
}

#[tokio::test]
async fn a_higher_epoch_fences_a_router() {
    let old = Server::ready(1).await;
    old.shards.stall_at(8);
    let stream = old.stream("hello", 30).await;
    let new = Server::start(old.shards.clone(), TempDir::new().unwrap(), |spec| spec.epoch = 2).await;
    assert!(outcome(stream).await.unwrap_err().contains("fenced"));
    assert!(old.get("/health").await.text().await.unwrap().contains("fenced"));
    assert_eq!(old.stream("hello", 2).await.status(), 503);

    old.shards.resume();
    new.model.ready().await.unwrap();
    assert_eq!(outcome(new.stream("hello", 30).await).await.unwrap().len(), 30);
}

#[tokio::test]
async fn mistakes_in_the_set_up_are_reported_rather_than_waited_out() {
    let server = Server::ready(2).await;
    let (ours, dir) = (&server.shards.addresses, server.dir.path());
    let others = Shards::start(dir, 2, None).await.addresses;
    let guarded = Shards::start(dir, 1, Some("secret".parse().unwrap())).await.addresses;
    for (addresses, expected) in [
        (vec![ours[1].clone()], "the group has 2 ranks"),
        (vec![ours[0].clone(), ours[0].clone()], "twice"),
        (vec![ours[0].clone(), others[1].clone()], "one group"),
        (guarded, "--cluster-token"),
    ] {
        let wrong = Server::start(server.shards.clone(), TempDir::new().unwrap(), |spec| spec.shards = addresses).await;
        let error = wrong.model.ready().await.unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn a_stream_continues_unchanged_on_shards_that_know_no_payload() {
    let server = Server::ready(2).await;
    let undisturbed = outcome(server.stream("hello", 30).await).await.unwrap();
    server.shards.stall_at(8);
    let stream = server.stream("hello", 30).await;
    server.until_served(30 + 4).await;
    server.shards.world().reads_payload = false;
    server.shards.world().crash();
    server.shards.resume();
    assert_eq!(outcome(stream).await.unwrap(), undisturbed);
}
