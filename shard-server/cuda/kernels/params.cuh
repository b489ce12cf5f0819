// What the host and the kernels share: constants, the rows of tables, and each kernel's arguments.
//
// A launch checks no types, so build.rs makes the Rust side from this file. It reads one constant or one field a line.
// A stride counts elements and is a multiple of 8. Whatever lies between a row's width and its stride is zero.
#pragma once
#include "primitives.cuh"

constexpr u32 NONE = 4294967295;
// Tokens in a block of the KV pool, called a page here to keep it apart from a block of threads.
constexpr u32 PAGE_TOKENS = 16;
constexpr u32 ROW_THREADS = 256;
constexpr u32 NORM_THREADS = 512;
constexpr u32 THIN_THREADS = 256;
constexpr u32 MERGE_THREADS = 128;
constexpr u32 SAMPLE_THREADS = 1024;
// What follows each row of halves in shared memory.
constexpr u32 ROW_PADDING = 8;
// Keys that attention takes in a step, for heads of up to NARROW_HEAD columns, and keys that share a softmax.
constexpr u32 TILE_KEYS = 64;
constexpr u32 NARROW_HEAD = 128;
constexpr u32 SEGMENT_KEYS = 256;
// Keys that are further from their query have the relative bias of this distance.
constexpr u32 BIAS_REACH = 128;
// Queries, counted as (token, head) pairs, of a warp.
constexpr u32 WARP_QUERIES = 16;
constexpr u32 SUM_DEPTH = 7;
// The outputs that a product's tensor cores take at once, and the inputs in a chunk of quantised ones.
constexpr u32 PANEL_OUTPUTS = 16;
constexpr u32 CHUNK_COLUMNS = 128;
constexpr u32 THIN_SUMS_A_ROW = 36;
constexpr u32 IDENTITY = 0;
constexpr u32 GELU = 1;
constexpr u32 GELU_TANH = 2;
constexpr u32 RELU = 3;
constexpr u32 TANH = 4;
constexpr u32 SILU = 5;
constexpr u32 QUICK_GELU = 6;
constexpr u32 GATE_SILU = 0;
constexpr u32 GATE_GELU_TANH = 1;
constexpr u32 GATE_CLAMPED = 2;
constexpr u32 GATE_GELU = 3;
constexpr u32 MAP_COPY = 0;
constexpr u32 MAP_MULTIPLY = 1;
constexpr u32 MAP_SIGMOID = 2;
constexpr u32 MAP_CAP = 3;
// The size of a delta net's keys and values, the columns of a state that a block takes, and the convolution's tokens.
constexpr u32 DELTA_DIM = 128;
constexpr u32 DELTA_STRIP = 32;
constexpr u32 DELTA_TAPS = 4;
constexpr u32 MOMENT_THREADS = 512;
// The size of the heads that `norm_and_rotate` takes.
constexpr u32 ROTATED_HEAD = 128;
// Of adapters: the columns of B that lie together, the step of ranks, and the modules that a matrix may have.
constexpr u32 STRIP = 16;
constexpr u32 RANK_STEP = 4;
constexpr u32 MAX_MODULES = 3;
constexpr u32 SHRINK_THREADS = 128;
constexpr u32 POOL_FIRST = 0;
constexpr u32 POOL_LAST = 1;
constexpr u32 POOL_MEAN = 2;
constexpr u32 POOL_MAX = 3;
constexpr u32 ALTERNATIVES = 20;
constexpr u32 SAMPLE_SHARED_BYTES = 17408;
constexpr u32 LOGPROBS_NONE = 0;
constexpr u32 LOGPROBS_RAW = 1;
constexpr u32 LOGPROBS_PROCESSED = 2;

// Consecutive words of an upload, and the address that they belong at.
struct Patch {
    u64 address;
    u32 first;
    u32 count;
};

// A token of the step. A row that pads a graph's batch has the slot NONE.
struct Row {
    u32 slot;
    u32 position;
    u32 segment;
    u32 rotary[3];  // The positions that RoPE turns it by: its time, row and column.
    u32 embedding;  // The row that a vision tower has made for it, or NONE.
};

// Query heads that read one KV head, at most WARP_QUERIES of them.
struct HeadGroup {
    u32 kv_head;
    u32 first_head;
    u32 heads;
};

// A block's share of attention: consecutive tokens of a sequence against some of its keys. Padding has no tokens.
struct Tile {
    u32 slot;
    u32 row;
    u32 tokens;
    u32 position;
    u32 key_start;  // A multiple of TILE_KEYS.
    u32 key_end;
    u32 keys_ahead;  // How many keys a query sees after its own.
    u32 partial;  // Where results wait for `merge_splits`, as [segment, token], or NONE if these are all of the keys.
    u32 folds;    // Whether its segments leave one result for each token. Only a row's first keys may.
};

// A row whose keys were split among tiles. Padding has no partials.
struct Split {
    u32 row;
    u32 first_partial;
    u32 partials;
    u32 stride;
};

// Part of a softmax: the largest score, in base 2, and the sum of the weights relative to it.
struct Mass {
    float largest;
    float total;
};

// A step of a sum over the ranks: where one of their subtrees lies, and how often the top two sums are then added.
struct Term {
    u32 slot;
    u32 additions;
};

// A row whose logits choose or score the token at `position`.
struct Pick {
    u32 slot;
    u32 position;
};

// A sequence's sampling rules. Its bias and end tokens are in tables of their own.
struct Rules {
    u64 seed;
    u32 prompt_length;
    u32 has_bias;
    float repetition_penalty;
    float frequency_penalty;
    u32 frequency_by_share;
    float presence_penalty;
    u32 min_tokens;
    float temperature;
    u32 top_k;
    float top_p;
    float min_p;
    float typical_p;
    u32 logprobs;
    u32 alternatives;
};

struct ScoredToken {
    u32 token;
    float logprob;
    u32 alternative_count;
    u32 alternative_tokens[20];
    float alternative_logprobs[20];
};

struct Gating {
    u32 kind;
    float alpha;  // With GATE_GELU_TANH, it multiplies the result.
    float limit;
};

// One of a row's experts. A row that pads a graph's batch has the expert NONE.
struct Choice {
    u32 expert;
    float weight;
};

// One matrix of one expert, by the addresses of its tables. The last two may be null.
struct ExpertMatrix {
    u64 bytes;
    u64 bias;
    u64 order;
    u32 outputs;
    u32 columns;
    u32 group_shift;
    u32 order_length;
};

// A block's share of a grouped product: consecutive sorted rows of one expert. Padding has none.
struct ExpertTile {
    u32 expert;
    u32 first_row;
    u32 rows;
};

// A span, as the recurrent layers see it. It starts from zeros if the source is NONE. Padding has no rows.
struct StateSpan {
    u32 first_row;
    u32 rows;
    u32 source;
    u32 save_after[3];  // A count of rows, or NONE. The sequence's own slot is first.
    u32 save_slots[3];
};

struct DeltaHead {
    u32 key_head;
    u32 strength_column;
    u32 step_column;
    float rate;
    float step_bias;
};

// A matrix, dense or packed. Both counts include padding.
struct Weights {
    const u8* bytes;
    u32 outputs;
    u32 columns;
    u32 group_shift;  // The logarithm of the columns that share a scale.
    u32 thin_order;   // packed.cuh has the two orders.
};

// What one slot of a matrix holds. The back ends' LowRankShape explains each field.
struct SlotShape {
    u32 rank;
    u32 ranks[3];
    float factors[3];
};

// A matrix's slots for adapters, laid out as the back ends' AdapterLayout says.
struct Slots {
    const u32* of_rows;  // A slot or NONE. Null if no row has a slot, and then nothing else is read.
    const SlotShape* shapes;
    const half_t* values;  // [slot, slot_values], in float16 whatever half_t is.
    const u32* first_strips;
    const u32* strip_modules;
    float* shrunk;  // [row, MAX_MODULES, max_rank]
    u32 slot_values;
    u32 max_rank;
    u32 modules;
    u32 input_stride;
    u32 first_up;
};

struct ShrinkParams {
    Slots slots;
    const half_t* input;
    u32 stride;
};

// What completes a product's sums. Any may be null, the scales together.
struct Completion {
    const float* row_scales;
    const float* output_scales;
    const float* bias;
    Slots adapters;
};

// Rows to write, of one type or the other.
struct Target {
    float* floats;
    half_t* halves;
    u32 stride;
};

struct PatchParams {
    const Patch* patches;
    const u32* words;
};

struct GatherParams {
    const u32* rows;
    const u8* input;
    u8* out;
    u32 row_bytes;
};

struct AppendParams {
    const Pick* picks;
    const u32* chosen;
    u32* tokens;  // [slot, sequence_tokens]
    u32 sequence_tokens;
    u32 count;
};

struct EmbedParams {
    const Row* rows;
    const u32* tokens;
    Weights table;  // [token - first_token, stride]
    float* out;
    u32 sequence_tokens;
    u32 first_token;
    u32 token_count;
    u32 stride;
};

struct PositionParams {
    const Row* rows;
    const half_t* positions;
    const half_t* segments;  // May be null.
    float* out;
    u32 stride;
};

struct NormParams {
    float* residual;
    const float* delta;  // May be null, as may the bias.
    const float* weight;
    const float* bias;
    half_t* out;
    u32 width;
    u32 stride;
    u32 centred;
    u32 in_place;
    float epsilon;
    float weight_offset;  // Is added to each weight.
};

struct ScaleParams {
    float* values;
    u32 stride;
    float factor;
};

struct ThinParams {
    Weights weights;
    const float* bias;  // One for each output of the weights, or null.
    const half_t* input;
    Target out;
    u32 rows;
    u32 input_stride;
    u32 outputs;
    u32 first_up;  // The first output that is gated, or 0 if there is no gate.
    Gating gating;
    u32 activation;
};

struct ProductParams {
    Weights weights;
    const half_t* input;
    Target out;
    u32 rows;
    u32 input_stride;
    u32 outputs;
};

struct RoundParams {
    const half_t* input;
    u8* out;
    float* scales;
    u32 rows;
    u32 input_stride;
    u32 out_stride;
};

struct CompareParams {
    const u8* found;
    const u8* expected;
    u32* differs;
    u32 row_bytes;
    u32 period;
};

struct ColumnsParams {
    const half_t* input;
    half_t* out;
    u32 input_stride;
    u32 out_stride;
    u32 width;
};

struct AddParams {
    float* sums;
    const float* other;
    u64 count;
};

struct TermsParams {
    const Term* terms;
    const float* received;  // [slot, count]
    float* out;
    u64 count;
    u32 term_count;
};

struct UnpackParams {
    Weights weights;
    half_t* out;
    u32 first_panel;
    u32 stride;
};

struct ReorderParams {
    const u32* order;
    const half_t* input;
    half_t* out;
    u32 input_stride;
    u32 out_stride;
};

struct ActivateParams {
    Completion with;
    Target out;
    u32 outputs;
    u32 activation;
};

struct GateParams {
    const half_t* gate_up;  // [row, 2, first_up]
    Completion with;
    half_t* out;
    u32 first_up;
    u32 stride;
    Gating gating;
};

struct MapParams {
    Target values;
    const float* other;
    u32 other_stride;
    u32 one_for_a_row;  // Whether the first column of `other` stands for all.
    u32 operation;
    float cap;
};

struct RouteParams {
    const Row* rows;
    const float* logits;
    const float* choice_bias;
    const float* scales;
    Choice* choices;  // [row, chosen]
    u32 stride;
    u32 experts;
    u32 chosen;
    u32 sigmoid;
    u32 groups;
    u32 kept_groups;
    u32 renormalize;
};

struct SortParams {
    const Choice* choices;
    u32* places;  // For each choice, its row once they are sorted by expert.
    ExpertTile* tiles;
    u32 pairs;
    u32 experts;
    u32 tile_rows;
    u32 tile_count;
};

// Each choice of a pass, its sorted row, and the experts' matrices that it is about to meet or has just met.
struct Pairs {
    const Choice* choices;
    const u32* places;
    const ExpertMatrix* matrices;
    u32 chosen;
};

struct SpreadParams {
    Pairs pairs;
    const half_t* input;
    half_t* out;
    u32 input_stride;
    u32 out_stride;
    u32 is_sorted;  // Whether the input has a row for each choice already.
};

struct GroupedParams {
    const ExpertTile* tiles;
    const ExpertMatrix* matrices;
    const half_t* input;
    Target out;
    u32 input_stride;
    u32 outputs;
};

struct ExpertGateParams {
    Pairs pairs;
    const half_t* gate_up;
    half_t* out;
    u32 first_up;
    u32 stride;
    Gating gating;
};

struct CombineParams {
    Pairs pairs;
    const float* outputs;
    float* out;
    u32 stride;
};

struct DeltaParams {
    const StateSpan* spans;
    const u32* row_spans;  // For each row, its span or NONE.
    const DeltaHead* heads;
    const float* convolution;  // [DELTA_TAPS, channel]
    const float* norm;
    const half_t* qkvz;
    const float* gates;
    float* convolved;  // [row, channel]. Each value is replaced by its head's result.
    float* states;     // [slot, state_length]
    half_t* out;
    u64 state_length;
    u32 key_heads;
    u32 value_heads;
    u32 gate_stride;
    float epsilon;
};

struct PoolParams {
    const u32* span_ends;
    const float* input;
    Target out;
    u32 pooling;
};

struct RotateParams {
    const Row* rows;
    const u32* page_tables;  // [slot, sequence_pages]
    const float* inverse_frequencies;
    const u32* axes;  // For each pair, which of a row's rotary positions it turns by.
    const float* query_norm;  // Null, as is the next, if heads have no norm.
    const float* key_norm;
    half_t* qkv;  // [row, heads + 2 * kv_heads, head_dim]
    // The address of [page, kv_head, keys then values, PAGE_TOKENS, head_dim]. A pool may move under a recorded graph.
    const u64* pool;
    u32 fp8;
    float key_factor;  // What multiplies keys and values before they are rounded to FP8.
    float value_factor;
    u32 sequence_pages;
    u32 heads;
    u32 kv_heads;
    u32 head_dim;
    u32 pairs;
    u32 interleaved;
    u32 value_norm;
    u32 present_heads;  // All of them, or only the queries.
    float rotation_scale;
    float epsilon;
};

struct AttentionParams {
    const Tile* tiles;
    const HeadGroup* groups;
    const u32* page_tables;
    const half_t* qkv;
    const u64* pool;
    half_t* out;          // [row, head, head_dim]
    float* partial_sums;  // [partial, head, head_dim]
    Mass* partial_masses;
    const float* sinks;  // For each head, a score in base 2. It may be null.
    const float* bias;   // [head, BIAS_REACH + key - query], in the units of the unscaled scores.
    u32 sequence_pages;
    u32 heads;
    u32 kv_heads;
    u32 group_count;
    u32 keys_behind;  // How many keys a query sees before its own.
    u32 fp8;
    u32 segment_mask;  // A segment ends at each position that has none of these bits.
    float scale;       // log2(e) times the scale of the scores and that of the keys.
    float value_scale;
};

struct MergeParams {
    const Split* splits;
    const float* partial_sums;
    const Mass* partial_masses;
    const float* sinks;
    half_t* out;
    u32 heads;
    u32 head_dim;
    float value_scale;
};

struct GatedSumParams {
    float* sums;
    const float* delta;
    const float* gate;
    u32 stride;
};

struct HeadNormParams {
    half_t* qkv;  // [row, 3, heads, ROTATED_HEAD]
    const float* query_norm;
    const float* key_norm;
    const float* turns;  // [row, pair, cosine and sine], or null.
    u32 heads;
    float epsilon;
};

struct TurnParams {
    half_t* qkv;         // [row, 3, heads, head_dim]
    const float* turns;  // [row, cosines then sines]
    u32 heads;
    u32 head_dim;
};

struct AverageParams {
    const float* input;
    float* out;
    u32 stride;
    u32 run;
};

struct EmbeddedParams {
    const Row* rows;
    const half_t* embeddings;
    float* sums;
    u32 stride;
    u32 add;
};

struct FullAttentionParams {
    const half_t* qkv;  // [row, 3, head, head_dim]
    half_t* out;
    const float* bias;  // [head, reach + key - query], or null.
    u32 reach;
    u32 rows;
    u32 heads;
    float scale;
};

struct MomentParams {
    const float* map;  // [pixel, channel]
    float* out;        // [part, sums and squares, channel]
    u32 pixels;
    u32 channels;
};

struct WindowParams {
    const float* map;
    const float* affine;  // [scale and shift, channel]
    half_t* out;          // [pixel - first_pixel, y, x, channel]
    u32 width;            // This and the height are those of the map, before any doubling.
    u32 height;
    u32 channels;
    u32 size;
    u32 doubled;
    u32 silu;
    u32 first_pixel;
    u32 values;
};

struct PlaceParams {
    const float* sums;
    const float* bias;  // May be null.
    float* map;
    u32 values;
    u32 channels;
    float factor;
    u32 accumulate;
};

struct SampleParams {
    const Pick* picks;
    const float* logits;     // [rank, pick, logit_stride]
    const u32* rank_starts;  // The first token of each rank, and then the size of the vocabulary.
    const Rules* rules;      // [slot]
    const u32* tokens;
    const float* biases;    // [slot, vocab]
    const u32* end_tokens;  // [slot, mask_words], a bit for each token.
    const u32* mask_of;     // [pick]: a row of `masks`, or NONE. Null if no pick has a mask.
    const u32* masks;
    float* joined;     // [block, vocab]. Null with one rank.
    float* processed;  // [block, vocab]
    u32* counts;       // [block, vocab], all zero between picks.
    ScoredToken* choices;
    u32* chosen;
    u32 count;
    u32 ranks;
    u32 logit_stride;
    u32 vocab;
    u32 mask_words;
    u32 sequence_tokens;
};

struct ProbeParams {
    const half_t* matrix;  // [16, 16]
    const float* numbers;  // [lane]
    u32* out;              // [probe, lane, 4]
};
