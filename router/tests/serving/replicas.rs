//! Requests that move between replicas.

use serde_json::{Value, json};
use shardfleet_router::ReplicaSpec;

use crate::{
    MAX_REQUESTS, PATIENCE, Server, eventually, outcome,
    shards::{POISON, Shards},
};

impl Server {
    /// Adds a replica, and waits until it is ready.
    async fn add_replica(&self, fingerprint: &str) -> Shards {
        let shards = Shards::start(self.dir.path(), 1, None).await;
        shards.world().group.fingerprint = fingerprint.into();
        let spec = ReplicaSpec {
            shards: shards.addresses.clone(),
            credentials: Default::default(),
            epoch: 1,
            step_timeout: PATIENCE,
            restart_timeout: PATIENCE,
        };
        self.model.add_replica(spec, Vec::new());
        let fleet = async || self.get("/v1/fleet").await.json::<Value>().await.unwrap();
        eventually(async || fleet().await["models"][0]["replicas"][1]["state"] == "ready").await;
        shards
    }

    fn lose_first_replica(&self) {
        self.shards.world().up = false;
        self.shards.world().crash();
    }
}

#[tokio::test]
async fn a_reply_is_the_same_wherever_its_replica_is_lost() {
    let body = json!({"prompt": "x".repeat(70), "max_tokens": 9, "seed": 7, "echo": true, "logprobs": 1});
    let undisturbed = Server::ready(1).await.ok("/v1/completions", body.clone()).await;
    for (position, steps) in [(1, 0), (40, 1), (64, 2), (70, 3), (77, 10)] {
        let server = Server::ready(1).await;
        server.shards.stall_at(position);
        let reply = tokio::spawn(server.request("/v1/completions").json(&body).send());
        server.until(json!({"running": 1, "steps": steps})).await;
        server.add_replica("fake").await;
        server.lose_first_replica();
        let reply: Value = reply.await.unwrap().unwrap().json().await.unwrap();
        assert_eq!((&reply["choices"], &reply["usage"]), (&undisturbed["choices"], &undisturbed["usage"]));
        assert_eq!(server.get("/health").await.status(), 200);
    }
}

#[tokio::test]
async fn a_stream_waits_for_its_own_weights_rather_than_move_to_others() {
    let server = Server::ready(1).await;
    let undisturbed = outcome(server.stream("hello", 30).await).await.unwrap();
    server.shards.stall_at(8);
    let stream = server.stream("hello", 30).await;
    let other = server.add_replica("other").await;
    server.lose_first_replica();
    server.until(json!({"state": "restarting", "queued": 1})).await;
    assert!(outcome(server.stream("new", 2).await).await.is_ok());

    server.shards.resume();
    server.shards.world().up = true;
    assert_eq!(outcome(stream).await.unwrap(), undisturbed);
    let world = other.world();
    let opened = world.ranks[0].steps.iter().flat_map(|step| &step.work).filter_map(|work| work.open.as_ref());
    assert_eq!(opened.map(|open| open.prompt_length).collect::<Vec<_>>(), [1, 3], "the probe and the new request");
}

#[tokio::test]
async fn a_poison_request_gets_four_crashes_in_all_however_many_replicas_there_are() {
    let server = Server::ready(1).await;
    let other = server.add_replica("fake").await;
    assert!(outcome(server.stream(&format!("hello{POISON}"), 5).await).await.unwrap_err().contains("crashed"));
    assert_eq!(server.shards.world().crashes + other.world().crashes, 4);
}

#[tokio::test]
async fn choices_beyond_the_limit_on_open_requests_take_turns() {
    let server = Server::ready(1).await;
    server.shards.stall_at(1);
    let body = json!({"prompt": "hello", "n": 20, "max_tokens": 3});
    let reply = tokio::spawn(server.request("/v1/completions").json(&body).send());
    let open = async || {
        let replica = server.replica().await;
        replica["queued"].as_u64().unwrap() + replica["running"].as_u64().unwrap()
    };
    // The last quarter of the places is left to others.
    let kept = MAX_REQUESTS.div_ceil(4);
    eventually(async || open().await == (MAX_REQUESTS - kept) as u64).await;
    let other = || server.request("/v1/completions").json(&json!({"prompt": "hello", "max_tokens": 3})).send();
    let others: Vec<_> = (0..kept).map(|_| tokio::spawn(other())).collect();
    eventually(async || open().await == MAX_REQUESTS as u64).await;
    assert_eq!(server.stream("hello", 2).await.status(), 429);
    assert_eq!(open().await, MAX_REQUESTS as u64);
    server.shards.resume();
    for other in others {
        assert_eq!(other.await.unwrap().unwrap().status(), 200);
    }
    let reply: Value = reply.await.unwrap().unwrap().json().await.unwrap();
    assert_eq!(reply["usage"]["completion_tokens"], 60);
    let metrics = server.get("/metrics").await.text().await.unwrap();
    assert!(metrics.contains("shardfleet_requests_open{model=\"fake\"} 0\n"), "every place is given back");
}
