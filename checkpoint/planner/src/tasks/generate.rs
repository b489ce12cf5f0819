//! A decoder's budgets. Each follows from the size of the KV pool, and memory grows with it, so one search finds all.

use shardfleet_checkpoint::{AdapterSlots, AttentionSpec, DecoderSpec, RopeScaling, Size, Vision};
use shardfleet_cpu::CpuFootprint;
use shardfleet_shard::SidePools;

use crate::{
    BLOCK_SIZE, Budgets, Plan, ShardPlan,
    options::{CONTEXT, FlagRules, INPUT, MAX_BUDGET, POOL, PREFILL, PlanOptions, TOTAL},
    solve::{Budgeting, Problem},
};

/// A CPU cannot work through a larger pool at a useful speed, and other programs want the memory.
const CPU_POOL_TOKENS: usize = 65_536;
/// A derived context shorter than this would start a server that is of no use.
const USEFUL_TOKENS: usize = 256;
/// Requests of the full length that a derived shard count has room for. With fewer, one long request stalls the rest.
const CONCURRENT_REQUESTS: usize = 4;
/// A recurrent model may run this many requests at once, however small its KV pool is.
const LEAST_STATES: usize = 4;
/// A prefill budget and batch size that need hardly any workspace.
const SMALL_STEP: (usize, usize) = (64, 8);

impl Budgeting for DecoderSpec {
    fn flag_rules(&self) -> FlagRules {
        const ROOM_FOR_OUTPUT: &str = "a reply needs room for a token";
        FlagRules {
            // A request is at least one token in and one out.
            at_least_two: &[TOTAL, POOL],
            bounds: &[
                (INPUT, 1, TOTAL, ROOM_FOR_OUTPUT),
                (TOTAL, 0, CONTEXT, "the model knows no later positions"),
                (INPUT, 1, CONTEXT, ROOM_FOR_OUTPUT),
                (TOTAL, 0, POOL, "the KV pool must hold one whole request"),
                (INPUT, 1, POOL, "the KV pool must hold a prompt and a token of its reply"),
                (PREFILL, 0, POOL, "the KV pool must hold the prompt tokens of a step"),
            ],
        }
    }

    fn meanings(&self) -> [Option<&'static str>; 5] {
        [
            Some("the longest prompt"),
            Some("prompt and reply of one request"),
            Some("prompt tokens in one step"),
            Some("the KV pool that running requests share"),
            Some("requests running at once"),
        ]
    }

    fn least_pool(&self, problem: &Problem<'_>) -> usize {
        let PlanOptions { max_input_tokens: input, max_total_tokens: total, .. } = problem.options;
        let needed = [total, input.map(|input| input + 1), problem.options.max_batch_prefill_tokens];
        let needed = needed.into_iter().flatten().fold(1, usize::max);
        let wanted = match problem.options.max_batch_total_tokens {
            Some(given) => given / BLOCK_SIZE * BLOCK_SIZE,
            None => total.unwrap_or(USEFUL_TOKENS.min(problem.config.max_position_embeddings)),
        };
        wanted.max(needed).next_multiple_of(BLOCK_SIZE)
    }

    fn budgets(&self, problem: &Problem<'_>, pool: usize) -> Budgets {
        let (options, (prefill, batch_size)) = (&problem.options, usual_step(problem));
        let max_total_tokens = options.max_total_tokens.unwrap_or(problem.config.max_position_embeddings.min(pool));
        Budgets {
            max_input_tokens: options.max_input_tokens.unwrap_or(max_total_tokens - 1),
            max_total_tokens,
            max_batch_prefill_tokens: options.max_batch_prefill_tokens.unwrap_or(prefill.min(pool)),
            max_batch_total_tokens: pool,
            // Each running sequence writes to a block of its own.
            max_batch_size: options
                .max_batch_size
                .unwrap_or(batch_size.min(pool / BLOCK_SIZE).min(most_states(problem, pool))),
        }
    }

    fn choose_shards(&self, problem: &Problem<'_>, fitting: &[usize]) -> (usize, String) {
        let PlanOptions { max_total_tokens, max_batch_total_tokens, max_batch_size, .. } = problem.options;
        if max_batch_total_tokens.is_some() {
            return (fitting[0], "that fit".into());
        }
        let length = max_total_tokens.unwrap_or(problem.config.max_position_embeddings);
        let requests = CONCURRENT_REQUESTS.min(max_batch_size.unwrap_or(usize::MAX));
        let pool = |count| largest_pool(problem.least_pool(), |pool| problem.fits(count, pool));
        let roomy =
            || fitting.iter().copied().filter(|&count| pool(count) >= requests * length.next_multiple_of(BLOCK_SIZE));
        // A step takes as long as its fullest rank, and heads that do not divide are held twice.
        let divides = |count: &usize| {
            let is_even = |it: &AttentionSpec| it.kv_heads.is_multiple_of(*count) || count.is_multiple_of(it.kv_heads);
            problem.config.attention_layers().all(|it| it.heads.is_multiple_of(*count) && is_even(it))
        };
        let room = format!("a KV pool for {requests} requests of {length} tokens");
        match (roomy().next(), roomy().find(divides)) {
            (Some(fewest), Some(even)) if even > fewest => {
                (even, format!("that share the heads evenly and leave {room}"))
            }
            (Some(fewest), _) => (fewest, format!("that leave {room}")),
            _ => {
                let roomiest = fitting.iter().copied().rev().max_by_key(|&count| pool(count));
                let advice = "a lower --max-total-tokens keeps one long request from filling it";
                (
                    roomiest.expect("some count fits"),
                    format!("that leave the largest pool, since none leave {room}; {advice}"),
                )
            }
        }
    }

    fn plan(&self, problem: &Problem<'_>, num_shard: usize) -> Plan {
        let (pool, pool_reason) = choose_pool(problem, num_shard);
        let plan = problem.plan_with(num_shard, pool);
        let full_length_requests = Some(pool / plan.budgets.max_total_tokens.next_multiple_of(BLOCK_SIZE));
        Plan { notes: notes(problem, &plan, pool_reason), full_length_requests, ..plan }
    }

    /// The step is cut only if the pool would otherwise be of no use.
    fn smaller_budgets<'a>(&self, asked: &Problem<'a>) -> Option<Problem<'a>> {
        let mut best = None;
        for step in [None, Some(usual_step(asked)), Some(SMALL_STEP)] {
            let fits = |pool| shrink(asked, pool, step).is_solvable();
            if !fits(BLOCK_SIZE) {
                continue;
            }
            // Free memory drifts, and the advice should still hold when it is tried.
            let pool = (largest_pool(BLOCK_SIZE, fits) / BLOCK_SIZE * 9).div_ceil(10) * BLOCK_SIZE;
            best = Some(shrink(asked, pool, step));
            if pool >= USEFUL_TOKENS {
                break;
            }
        }
        best
    }
}

/// The prefill budget and the batch size where the pool does not limit them.
fn usual_step(problem: &Problem<'_>) -> (usize, usize) {
    if problem.hardware.is_cpu() { (512, 128) } else { (8192, 256) }
}

/// As many sequences as have states that take the memory of the KV pool, so that neither crowds the other out.
fn most_states(problem: &Problem<'_>, pool: usize) -> usize {
    let (ranks, device) = (problem.counted.ranks(problem.config, problem.dtype, 1), &CpuFootprint::PLAIN);
    let [_, state] = ranks.first().side_pool_bytes(device, SidePools { state_slots: 1, ..SidePools::default() });
    let states = ranks.first().kv_bytes_per_token(device).saturating_mul(pool as u64).checked_div(state);
    states.map_or(usize::MAX, |states| LEAST_STATES.max(states as usize))
}

/// The pool, and why it is that size.
fn choose_pool(problem: &Problem<'_>, num_shard: usize) -> (usize, &'static str) {
    let least = problem.least_pool();
    if problem.options.max_batch_total_tokens.is_some() {
        return (least, "rounded to whole KV blocks");
    }
    let most = largest_pool(least, |pool| problem.fits(num_shard, pool));
    let all = (most, "all the memory that is left");
    if !problem.hardware.is_cpu() {
        return all;
    }
    let one_request = problem.task.budgets(problem, most).max_total_tokens.next_multiple_of(BLOCK_SIZE).max(least);
    let shards = problem.plan_with(num_shard, one_request).shards;
    let load = |bytes: fn(&ShardPlan) -> u64| problem.hardware.load(&shards, bytes);
    let free = problem.hardware.usable_bytes() - problem.hardware.needed_bytes(&shards) + load(ShardPlan::cache_bytes);
    let fits_in_half =
        |pool| problem.hardware.load(&problem.plan_with(num_shard, pool).shards, ShardPlan::cache_bytes) <= free / 2;
    let half = largest_pool(0, fits_in_half);
    let chosen = match half.min(CPU_POOL_TOKENS) {
        pool if pool < one_request => (one_request, "what one full request or step needs"),
        CPU_POOL_TOKENS => (CPU_POOL_TOKENS, "the most that is taken on a CPU without being asked"),
        _ => (half, "half of the free memory"),
    };
    if chosen.0 < most { chosen } else { all }
}

fn notes(problem: &Problem<'_>, plan: &Plan, pool_reason: &str) -> Vec<String> {
    let (options, budgets, context) = (&problem.options, &plan.budgets, problem.config.max_position_embeddings);
    let mut notes = problem.notes_on_placement(plan);
    let short_context = |attention: &AttentionSpec| match attention.rope.scaling {
        RopeScaling::Long { original_context, .. } => Some(original_context),
        _ => None,
    };
    if let Some(short) = problem.config.attention_layers().find_map(short_context)
        && budgets.max_total_tokens > short
    {
        notes.push(format!(
            "longrope uses its long factors for every request; --max-total-tokens {short} or less picks the short ones"
        ));
    }
    let pool = budgets.max_batch_total_tokens;
    let bytes = |of: fn(&ShardPlan) -> u64| Size(plan.shards.iter().map(of).fold(0, u64::saturating_add));
    if options.max_batch_total_tokens != Some(pool) {
        notes.push(format!("--max-batch-total-tokens {pool} ({} of KV): {pool_reason}", bytes(|it| it.kv_bytes)));
    }
    let SidePools { window_blocks, state_slots, .. } = SidePools::of(problem.config, budgets);
    if let Some(window) = problem.config.pooled_window() {
        let (tokens, bytes) = (window_blocks * BLOCK_SIZE, bytes(|it| it.window_bytes));
        notes.push(format!(
            "the windowed layers keep only a request's last {window} tokens, in a further pool of {tokens} ({bytes})"
        ));
    }
    if state_slots > 0 {
        let bytes = bytes(|it| it.state_bytes);
        notes.push(format!("the recurrent layers keep {state_slots} states ({bytes}): one for each running request, and the rest for the prefix cache"));
    }
    if let Some(AdapterSlots { count, rank }) = problem.config.adapter_slots {
        let bytes = Size(problem.counted.ranks(problem.config, problem.dtype, plan.num_shard).adapter_bytes());
        notes.push(format!("the weights include {bytes} for adapters: --max-loras {count} of --max-lora-rank {rank}"));
    }
    let ranks = problem.counted.ranks(problem.config, problem.dtype, plan.num_shard);
    if let Some(tower) = problem.hardware.with_footprint(1, |device| ranks.first().tower(device, budgets)) {
        let bytes = Size(tower.weights_bytes + tower.workspace_bytes);
        notes.push(format!("the model takes pictures, for {bytes} on each shard; --language-model-only saves that"));
    } else if let Vision::Unused(reason) = &problem.config.vision {
        notes.push(format!("the model takes no pictures, since {reason}"));
    }
    let draft = problem.hardware.with_footprint(plan.threads, |device| ranks.first().draft_bytes(device, budgets));
    if let Some([weights, rest]) = draft.map(|bytes| bytes.map(Size)) {
        notes.push(format!(
            "the draft model is on rank 0: {weights} in the weights, and {rest} in the workspace, with its KV"
        ));
    }
    if problem.config.draft_head().is_some() {
        notes.push("the weights and the KV pool include the draft head, which is one more layer".into());
    }
    if options.max_total_tokens.is_none() && budgets.max_total_tokens < context {
        notes.push(format!(
            "--max-total-tokens {pool}: reduced from the model's context of {context} to what the KV pool holds"
        ));
    }
    let (prefill, batch_size) = usual_step(problem);
    for (flag, given, usual, value) in [
        ("--max-batch-prefill-tokens", options.max_batch_prefill_tokens, prefill, budgets.max_batch_prefill_tokens),
        ("--max-batch-size", options.max_batch_size, batch_size, budgets.max_batch_size),
    ] {
        if given.is_none() && value < usual {
            notes.push(format!("{flag} {value}: reduced from {usual} to what the KV pool holds"));
        }
    }
    notes
}

/// `asked`, cut down to need no more than `pool` tokens of KV, and to a `step` of prefill budget and batch size.
fn shrink<'a>(asked: &Problem<'a>, pool: usize, step: Option<(usize, usize)>) -> Problem<'a> {
    let mut options = asked.options;
    if let Some((prefill, batch_size)) = step {
        let usual = usual_step(asked);
        let cap = |given: Option<usize>, usual, most| if given.unwrap_or(usual) > most { Some(most) } else { given };
        options.max_batch_prefill_tokens = cap(options.max_batch_prefill_tokens, usual.0, prefill);
        options.max_batch_size = cap(options.max_batch_size, usual.1, batch_size);
    }
    if pool < USEFUL_TOKENS {
        // A pool this small is never derived.
        options.max_batch_total_tokens.get_or_insert(pool);
    }
    let pool = options.max_batch_total_tokens.map_or(pool, |given| given.min(pool));
    for given in
        [&mut options.max_batch_total_tokens, &mut options.max_total_tokens, &mut options.max_batch_prefill_tokens]
    {
        *given = given.map(|tokens| tokens.min(pool));
    }
    options.max_input_tokens = options.max_input_tokens.map(|tokens| tokens.min(pool - 1));
    Problem { options, ..*asked }
}

/// The largest whole number of blocks that `fits`, in tokens, given that `least` does.
fn largest_pool(least: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut fitting, mut too_many) = (least / BLOCK_SIZE, MAX_BUDGET / BLOCK_SIZE + 1);
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        if fits(middle * BLOCK_SIZE) { fitting = middle } else { too_many = middle }
    }
    fitting * BLOCK_SIZE
}
