//! How each family of models marks its tool calls and its thoughts.

pub(super) const END_CALL: &str = "</tool_call>";
/// Newer Mistral's, between a name and its arguments.
pub(super) const ARGUMENTS: &str = "[ARGS]";
/// Gemma's, on both sides of a string.
pub(super) const QUOTE: &str = "<|\"|>";
pub(super) const FUNCTION: &str = "<function=";

/// The tags of gpt-oss, whose reply is a row of messages, each with a header that names its channel.
pub(super) mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const CALL: &str = "<|call|>";
    pub const RETURN: &str = "<|return|>";
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ToolCallFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, which Qwen used up to version 3.
    Hermes,
    /// `{"name": "f", "parameters": {}}` as the whole reply, with or without `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`.
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{}`.
    MistralNamed,
    /// `f`, a line break and `{}`. Each call is an assistant's turn of its own.
    Glm4,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]`. The smaller models write `<tool_call>` instead.
    Granite,
    /// Granite's, closed by `<|/tool_call|>`.
    Phi,
    /// `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`, on several lines.
    QwenXml,
    /// `<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.
    GlmXml,
    /// `<|tool_call>call:f{key:<|"|>value<|"|>}<tool_call|>`.
    Gemma,
    /// A message whose header has `to=functions.f`.
    Harmony,
}

impl ToolCallFormat {
    /// The format whose marks are in the text of a template.
    pub fn named_in(template: &str) -> Option<Self> {
        let has = |text| template.contains(text);
        Some(match () {
            () if ThoughtFormat::named_in(template) == Some(ThoughtFormat::Harmony) => Self::Harmony,
            () if has("<|tool_call>") => Self::Gemma,
            () if has("<tool_call>") && has(FUNCTION) => Self::QwenXml,
            () if has("<tool_call>") && has("<arg_key>") => Self::GlmXml,
            () if has("[TOOL_CALLS]") && has(ARGUMENTS) => Self::MistralNamed,
            () if has("[TOOL_CALLS]") => Self::MistralList,
            () if has("<|/tool|>") => Self::Phi,
            () if has("<|tool_call|>") => Self::Granite,
            () if has("<tool_call>") => Self::Hermes,
            () if has("ipython") && !has(FUNCTION) => Self::Llama3,
            () if has("<|observation|>") || has("[gMASK]") => Self::Glm4,
            () => return None,
        })
    }

    /// The tags that announce a call. The first is the usual one.
    pub fn openings(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::GlmXml => &["<tool_call>"],
            // Qwen3-Coder often leaves the outer tag out.
            Self::QwenXml => &["<tool_call>", FUNCTION],
            Self::Llama3 => &["<|python_tag|>"],
            Self::MistralList | Self::MistralNamed => &["[TOOL_CALLS]"],
            Self::Glm4 => &["<|assistant|>"],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::Phi => &["<|tool_call|>", "functools"],
            Self::Gemma => &["<|tool_call>"],
            Self::Harmony => &[],
        }
    }

    /// The tags that may follow a call.
    pub fn closings(self) -> &'static [&'static str] {
        match self {
            Self::Phi => &["<|/tool_call|>"],
            Self::Gemma => &["<tool_call|>", "<|tool_response>"],
            _ => &[END_CALL],
        }
    }

    pub fn xml(self) -> Option<&'static XmlTags> {
        match self {
            Self::QwenXml => Some(&QWEN_XML),
            Self::GlmXml => Some(&GLM_XML),
            _ => None,
        }
    }

    /// Every tag of a call.
    pub fn tags(self) -> impl Iterator<Item = &'static str> {
        let inner: &[_] = match self {
            Self::MistralList | Self::MistralNamed => &[ARGUMENTS, "[CALL_ID]"],
            Self::Gemma => &[QUOTE],
            Self::Harmony => &[harmony::CALL],
            _ => &[],
        };
        let xml = self.xml().into_iter().flat_map(|xml| [xml.key, xml.end_key, xml.value, xml.end_value, xml.end]);
        let outer = self.openings().iter().chain(self.closings()).chain(inner).copied();
        outer.chain(xml).filter(|tag| tag.len() > 1)
    }

    /// Whether one tag announces a JSON list of calls.
    pub fn is_list(self) -> bool {
        matches!(self, Self::MistralList | Self::Granite | Self::Phi)
    }

    /// Another for each `seed`, and for Mistral the nine letters and digits that its templates insist on.
    pub fn call_id(self, seed: u128) -> String {
        use rand::{
            SeedableRng,
            distr::{Alphanumeric, SampleString},
            rngs::StdRng,
        };
        let mut key = [0; 32];
        key[..16].copy_from_slice(&seed.to_le_bytes());
        let rng = &mut StdRng::from_seed(key);
        match self {
            Self::MistralList | Self::MistralNamed => Alphanumeric.sample_string(rng, 9),
            _ => format!("call_{}", Alphanumeric.sample_string(rng, 24)),
        }
    }
}

/// The tags around arguments whose values have no quotes.
pub(super) struct XmlTags {
    pub key: &'static str,
    pub end_key: &'static str,
    pub value: &'static str,
    pub end_value: &'static str,
    /// After the last argument.
    pub end: &'static str,
    /// What stands on each side of a value, and is no part of it.
    pub gap: &'static str,
}

const QWEN_XML: XmlTags =
    XmlTags { key: "<parameter=", end_key: ">", value: "", end_value: "</parameter>", end: "</function>", gap: "\n" };
const GLM_XML: XmlTags = XmlTags {
    key: "<arg_key>",
    end_key: "</arg_key>",
    value: "<arg_value>",
    end_value: "</arg_value>",
    end: END_CALL,
    gap: "",
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ThoughtFormat {
    Think,
    /// Magistral's and Ministral's.
    Brackets,
    Gemma,
    Harmony,
}

impl ThoughtFormat {
    /// Those that are read at the start of any reply, whatever the template.
    pub const TAGGED: [Self; 3] = [Self::Think, Self::Brackets, Self::Gemma];

    pub fn named_in(template: &str) -> Option<Self> {
        let has = |text| template.contains(text);
        Some(match () {
            () if has(harmony::CHANNEL) && has(harmony::MESSAGE) => Self::Harmony,
            () if has("<|channel>") => Self::Gemma,
            () if has("[THINK]") => Self::Brackets,
            () if has("think>") => Self::Think,
            () => return None,
        })
    }

    pub fn opening(self) -> &'static str {
        match self {
            Self::Think => "<think>",
            Self::Brackets => "[THINK]",
            Self::Gemma => "<|channel>thought",
            Self::Harmony => "<|channel|>analysis<|message|>",
        }
    }

    pub fn closing(self) -> &'static str {
        match self {
            Self::Think => "</think>",
            Self::Brackets => "[/THINK]",
            Self::Gemma => "<channel|>",
            Self::Harmony => harmony::END,
        }
    }

    pub fn tags(self) -> Vec<&'static str> {
        use harmony::{CALL, CHANNEL, CONSTRAIN, END, MESSAGE, RETURN, START};
        match self {
            Self::Think | Self::Brackets => vec![self.opening(), self.closing()],
            Self::Gemma => vec!["<|channel>", self.closing()],
            Self::Harmony => vec![START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN],
        }
    }
}
