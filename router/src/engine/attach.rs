//! One attempt to take charge of a group: claim every rank, check that they are one whole group, finish what an
//! earlier router left half sent, and run a probe.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use shardfleet_proto::{
    shard::{
        Attach, Attached, Group, Open, PROTOCOL_VERSION, RouterMessage, SequenceResult, Step, Work,
        adapters_client::AdaptersClient, router_message, shard_client::ShardClient, shard_message,
    },
    transport::{Address, Connection, MAX_MESSAGE_BYTES},
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{
    ReplicaSpec,
    link::{Link, Loss, Rank},
    wire,
};
use crate::sequence::{Payload, Probe};

/// A frozen shard's kernel still accepts connections.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);
/// The scheduler's sequences count from 1.
const PROBE: u64 = 0;

pub(super) async fn attach(spec: &ReplicaSpec, leased: bool) -> Result<Link, Loss> {
    let mut claims = claim_all(spec, leased).await?;
    claims.sort_by_key(|(_, attached)| attached.rank);
    let group = check_group(&claims)?;
    let (first_step, backlog) = catch_up(&claims)?;
    let mut link = Link::new(group, claims.into_iter().map(|(rank, _)| rank).collect(), first_step, spec.step_timeout);
    probe(&mut link, backlog).await?;
    Ok(link)
}

async fn claim_all(spec: &ReplicaSpec, leased: bool) -> Result<Vec<(Rank, Attached)>, Loss> {
    // A second stream to one shard would replace the first, and look like another router.
    if let Some((_, twice)) = spec.shards.iter().enumerate().find(|(at, address)| spec.shards[..*at].contains(address))
    {
        return Err(Loss::Refused(format!("{twice} is in --shards twice")));
    }
    let connections = spec.shards.iter().map(|address| {
        in_time(address, async {
            address.connect_with(&spec.credentials).await.map_err(|error| match leased && error.is_tls_refusal() {
                // Another router may do better. One with shards of its own keeps trying, since files may be renewed.
                true => Loss::Refused(error.to_string()),
                false => Loss::Broken(error.to_string()),
            })
        })
    });
    let connections = try_join_all(connections).await?;
    // Every claim is seen through even if another fails: one left on its way could arrive after the next attempt's.
    let claims = spec.shards.iter().zip(connections).map(|(address, to)| in_time(address, claim(address, to, spec)));
    let mut claims = join_all(claims).await;
    claims.sort_by_key(|claim| matches!(claim, Err(Loss::Broken(_))));
    claims.into_iter().collect()
}

async fn in_time<T>(address: &Address, call: impl Future<Output = Result<T, Loss>>) -> Result<T, Loss> {
    let late = |_| Loss::Broken(format!("{address} did not answer within {ATTACH_TIMEOUT:?}"));
    timeout(ATTACH_TIMEOUT, call).await.map_err(late)?
}

async fn claim(address: &Address, connection: Connection, spec: &ReplicaSpec) -> Result<(Rank, Attached), Loss> {
    let failed = |status| Loss::from_status(address, &status);
    let (outbox, messages) = mpsc::unbounded_channel();
    let attach = Attach { protocol_version: PROTOCOL_VERSION, epoch: spec.epoch, group_size: spec.shards.len() as u32 };
    _ = outbox.send(RouterMessage { kind: Some(router_message::Kind::Attach(attach)) });
    let adapters = AdaptersClient::new(connection.clone());
    let mut client = ShardClient::new(connection)
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
        .max_encoding_message_size(MAX_MESSAGE_BYTES);
    let mut inbox = client.steps(UnboundedReceiverStream::new(messages)).await.map_err(failed)?.into_inner();
    match inbox.message().await.map_err(failed)?.and_then(|message| message.kind) {
        Some(shard_message::Kind::Attached(attached)) => {
            let (cost, device) = (attached.cost.unwrap_or_default(), attached.device.clone());
            let reads_payload = attached.reads_payload;
            Ok((
                Rank { address: address.clone(), client, adapters, outbox, inbox, cost, device, reads_payload },
                attached,
            ))
        }
        _ => Err(Loss::Broken(format!("{address} did not accept the router's claim"))),
    }
}

/// The group that `claims`, in rank order, make up.
fn check_group(claims: &[(Rank, Attached)]) -> Result<Group, Loss> {
    let Some(mut group) = claims.first().and_then(|(_, attached)| attached.group.clone()) else {
        return Err(Loss::Refused("no shard describes a group: give every rank's address in --shards".into()));
    };
    let id = |attached: &Attached| attached.group.as_ref().map_or(0, |group| group.id);
    let roll_call = || {
        let line = |(rank, attached): &(Rank, Attached)| {
            format!("{} is rank {} of group {:x}", rank.address, attached.rank, id(attached))
        };
        claims.iter().map(line).collect::<Vec<_>>().join(", ")
    };
    if claims.iter().any(|(_, attached)| id(attached) != group.id) {
        return Err(Loss::Mixed(format!("{}: give the ranks of one group in --shards", roll_call())));
    }
    if !claims.iter().map(|(_, attached)| attached.rank).eq(0..group.size) {
        let size = group.size;
        return Err(Loss::Refused(format!("the group has {size} ranks, but {}: give each in --shards", roll_call())));
    }
    // Requests are validated against these, so they must promise no more than the scheduler accepts.
    group.max_total_tokens = wire::limits(&group).longest_request() as u32;
    group.max_input_tokens = group.max_input_tokens.min(group.max_total_tokens);
    if group.max_total_tokens < 2 || group.max_sequences == 0 || group.max_batch_prefill_tokens == 0 {
        return Err(Loss::Refused(format!("the shards' budgets leave no room for a request: {group:?}")));
    }
    Ok(group)
}

/// Sends each rank the steps that only others got. Returns the next step's id, and how long the old steps may take.
fn catch_up(claims: &[(Rank, Attached)]) -> Result<(u64, Duration), Loss> {
    let (_, ahead) = claims.iter().max_by_key(|(_, attached)| attached.next_step).expect("a group has a rank");
    for (rank, attached) in claims {
        for id in attached.next_step..ahead.next_step {
            let missing = || Loss::Broken(format!("{} lacks step {id}, which no rank remembers", rank.address));
            rank.send(ahead.recent_steps.iter().find(|step| step.id == id).ok_or_else(missing)?.clone());
        }
    }
    let backlog = ahead.recent_steps.iter().map(|step| Duration::from_millis(step.deadline_ms.into())).sum();
    Ok((ahead.next_step, backlog))
}

/// Makes one token, an encoder's row or a tiny image, away from any client's request, and leaves no sequence open.
async fn probe(link: &mut Link, backlog: Duration) -> Result<(), Loss> {
    let Probe { payload, sample, stages } = Payload::probe(link.group());
    let open = Some(Open { tokens: vec![0], prompt_length: 1, payload: Some(payload.to_wire()), ..Open::default() });
    // Shards ignore the window block and the state slot unless their model needs them.
    let work = Work {
        sequence: PROBE,
        open,
        new_blocks: vec![0],
        new_window_blocks: vec![0],
        state: Some(Default::default()),
        start: 0,
        count: 1,
        sample,
        ..Work::default()
    };
    link.send(Step { work: vec![work], ..Default::default() }, 0);
    link.extend_deadline(backlog);
    for stage in 1..stages {
        link.next_result().await?;
        let work = vec![Work { sequence: PROBE, stage, count: 1, ..Work::default() }];
        link.send(Step { work, ..Default::default() }, 0);
    }
    link.send(Step { release: vec![PROBE], ..Default::default() }, 0);
    let is_empty = |it: &SequenceResult| it.tokens.is_empty() && it.row.is_empty() && it.pixels.is_empty();
    if link.next_result().await?.sequences.iter().all(is_empty) {
        return Err(Loss::Broken("the shards answered the probe without a token, a row or an image".into()));
    }
    link.next_result().await.map(drop)
}
