//! Tokenizing and detokenizing without generating, for every API.

use std::ops::Range;

use shardfleet_tokenizer::Input;

use crate::{
    Router,
    error::Error,
    request::{Prompt, check_vocabulary},
};

pub(crate) struct Tokenized {
    pub ids: Vec<u32>,
    /// The text as given, or what a conversation became.
    pub text: String,
    /// If asked for, the bytes of `text` that each id came from.
    pub spans: Vec<Range<usize>>,
}

impl Router {
    /// The ids that `generate` would make of the prompt that was given in `field`, however many they are.
    pub(crate) async fn tokenize(
        &self,
        model: Option<&str>,
        field: &str,
        prompt: Prompt,
        with_spans: bool,
    ) -> Result<Tokenized, Error> {
        let model = self.model(model)?;
        let _slot = self.take_slot(&model, 1)?;
        let (ids, text, add_special_tokens) = match prompt {
            Prompt::Tokens(_) => return Err(Error::invalid(field, "is tokenized already")),
            Prompt::Text { text, add_special_tokens } if with_spans => (Vec::new(), text, add_special_tokens),
            Prompt::Text { text, add_special_tokens } => {
                let input = Input::Text { text: text.clone(), add_special_tokens };
                (model.encode_even_if_empty(field, input).await?.ids, text, add_special_tokens)
            }
            Prompt::Chat(conversation) => {
                let encoded = model.encode(field, Input::Chat(conversation.for_template(&model.dialect).0)).await?;
                (encoded.ids, encoded.rendered.unwrap_or_default(), false)
            }
        };
        if !with_spans {
            return Ok(Tokenized { ids, text, spans: Vec::new() });
        }
        let find_spans = move || {
            let (ids, spans) = model.tokenizer.spans(&text, add_special_tokens)?.into_iter().unzip();
            Ok(Tokenized { ids, text, spans })
        };
        self.work(find_spans).await?.map_err(|error| Error::encoding(field, error))
    }

    pub(crate) async fn detokenize(
        &self,
        model: Option<&str>,
        field: &str,
        ids: Vec<u32>,
        skip_special_tokens: bool,
    ) -> Result<String, Error> {
        let model = self.model(model)?;
        let _slot = self.take_slot(&model, 1)?;
        check_vocabulary(field, &ids, &*model.group()?)?;
        self.work(move || model.tokenizer.decode(&ids, skip_special_tokens)).await
    }
}
