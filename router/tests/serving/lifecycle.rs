//! Overload, departing clients, and the ways in which serving ends.

use std::time::Duration;

use serde_json::json;

use crate::{MAX_REQUESTS, PATIENCE, Server, eventually, outcome};

#[tokio::test]
async fn the_excess_gets_429_until_a_request_ends() {
    let server = Server::ready(1).await;
    server.shards.stall_at(6);
    let mut streams = Vec::new();
    for _ in 0..MAX_REQUESTS {
        streams.push(server.stream("hello", 9).await);
    }
    for refused in [server.stream("hello", 9).await, server.post("/generate", json!({"inputs": "a"})).await] {
        assert_eq!(refused.status(), 429);
        assert_eq!(refused.headers()["retry-after"], "1");
    }
    assert_eq!(server.get("/health").await.status(), 200);

    // Nobody reads the others while the last is served.
    server.shards.resume();
    assert!(outcome(streams.pop().unwrap()).await.is_ok());
    assert_eq!(server.stream("hello", 9).await.status(), 200);
}

#[tokio::test]
async fn departed_clients_free_their_work() {
    let server = Server::ready(1).await;
    server.shards.stall_at(8);
    let whole = || tokio::spawn(server.request("/v1/completions").json(&json!({"prompt": "hello"})).send());
    let running = whole();
    server.until_served(4).await;
    let (queued, stream) = (whole(), server.stream("hello", 100).await);
    server.until(json!({"running": 1, "queued": 2})).await;

    running.abort();
    queued.abort();
    drop(stream);
    server.until(json!({"running": 0, "queued": 0, "kv_blocks_used": 0})).await;
    server.shards.resume();
    eventually(async || server.shards.world().ranks[0].sequences.is_empty()).await;
    assert_eq!(server.model.tokens_served(), 4);
    assert!(server.router.drain(PATIENCE).await);
}

#[tokio::test]
async fn a_drain_lets_open_streams_finish() {
    let server = Server::ready(1).await;
    server.shards.stall_at(8);
    let stream = server.stream("hello", 30).await;
    let router = server.router.clone();
    let drain = tokio::spawn(async move { router.drain(PATIENCE).await });
    eventually(async || server.get("/health").await.status() == 503).await;
    assert_eq!(server.stream("hello", 2).await.status(), 503);
    assert_eq!(server.get("/livez").await.status(), 200);
    assert!(!drain.is_finished());

    server.shards.resume();
    assert!(drain.await.unwrap());
    server.router.shutdown();
    server.serving.await.unwrap().unwrap();
    assert_eq!(outcome(stream).await.unwrap().len(), 30);
}

#[tokio::test]
async fn a_drain_that_times_out_ends_streams_with_an_error() {
    let server = Server::ready(1).await;
    server.shards.stall_at(8);
    let stream = server.stream("hello", 30).await;
    assert!(!server.router.drain(Duration::from_millis(20)).await);
    server.router.shutdown();
    server.serving.await.unwrap().unwrap();
    assert!(outcome(stream).await.unwrap_err().contains("shutting down"));
}

#[tokio::test]
async fn a_failed_model_answers_with_its_report_and_a_removed_one_is_unknown() {
    let server = Server::ready(1).await;
    server.shards.stall_at(8);
    let stream = server.stream("hello", 30).await;
    server.model.fail("rank 0 ran out of memory".into());
    assert_eq!(outcome(stream).await.unwrap_err(), "rank 0 ran out of memory");
    let refused = server.stream("hello", 2).await;
    assert_eq!(refused.status(), 503);
    assert!(refused.text().await.unwrap().contains("out of memory"));
    assert!(server.model.ready().await.is_err());

    server.model.remove();
    assert_eq!(server.post("/v1/completions", json!({"model": "fake", "prompt": "a"})).await.status(), 404);
}

#[tokio::test]
async fn a_waiting_stream_gets_keep_alive_comments() {
    let server = Server::ready(1).await;
    server.shards.stall_at(1);
    let mut stream = server.stream("hello", 2).await;
    assert_eq!(stream.chunk().await.unwrap().unwrap(), ": keep-alive\n\n");
}
