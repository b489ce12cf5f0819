//! Reads a JSON request body. Errors name the field, null means absent, and unknown keys are ignored.

use std::convert::Infallible;

use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    api::intake::Received,
    error::Error,
    validate::{
        excerpt,
        json::{self, Lenient},
        not_json, parse_json,
    },
};

/// A field that is known but not implemented: its dotted path, and as JSON the values that ask for nothing.
pub(crate) type Unsupported = (&'static str, &'static [&'static str]);

/// A handler reads it itself, so that an error in it takes the shape of that handler's API.
pub(crate) struct UnreadBody(Received);

impl<S: Sync> FromRequest<S> for UnreadBody {
    type Rejection = Infallible;

    async fn from_request(mut request: Request, _: &S) -> Result<Self, Infallible> {
        Ok(Self(request.extensions_mut().remove().expect("every POST has passed the intake")))
    }
}

impl UnreadBody {
    pub fn read(self) -> Result<Body, Error> {
        let Self(Received(text)) = self;
        match json::parse(&text?) {
            Ok(Value::Object(mut fields)) => {
                fields.retain(|key, value| !is_placeholder(key, value));
                Ok(Body(fields.into()))
            }
            Ok(_) => Err(Error::Malformed("it must be a JSON object".into())),
            Err(error) => Err(Error::Malformed(format!("it {}", not_json(&error)))),
        }
    }
}

/// Go writes an absent string as an empty one, and Lua an empty list as an object. These fields take several types, so
/// [`Lenient`] cannot know.
fn is_placeholder(key: &str, value: &Value) -> bool {
    match key {
        "tool_choice" | "reasoning_effort" | "previous_response_id" => value == "",
        "stop" | "system" => value.as_object().is_some_and(|fields| fields.is_empty()),
        _ => false,
    }
}

pub(crate) struct Body(Value);

impl Body {
    fn at(&self, dotted_path: &str) -> &Value {
        dotted_path.split('.').fold(&self.0, |value, key| &value[key])
    }

    pub fn has(&self, dotted_path: &str) -> bool {
        !self.at(dotted_path).is_null()
    }

    pub fn set(&mut self, key: &str, text: String) {
        self.0[key] = text.into();
    }

    /// Reads the fields of the object `key` as if they were the body's own. It may be JSON inside a string.
    pub fn hoist(&mut self, key: &str) -> Result<(), Error> {
        let inner = match self.0[key].take() {
            Value::String(text) if text.trim().is_empty() => Value::Null,
            Value::String(text) => parse_json(key, &text)?,
            inner => inner,
        };
        match inner {
            Value::Null => {}
            Value::Object(fields) => {
                fields.into_iter().filter(|(_, value)| !value.is_null()).for_each(|(key, value)| self.0[key] = value);
            }
            _ => return Err(Error::invalid(key, "must be a JSON object")),
        }
        Ok(())
    }

    /// The fields that `T` knows. Several types may read one body, since serde's `flatten` would lose the path.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_path_to_error::deserialize(Lenient(&self.0)).map_err(|error| {
            // serde quotes the offending value, which could be megabytes long.
            let cause: String = error.inner().to_string().chars().take(200).collect();
            match error.path().iter().next() {
                Some(_) => Error::invalid(excerpt(&error.path().to_string()), format!("is not valid: {cause}")),
                None => Error::Malformed(cause),
            }
        })
    }

    /// Refuses the first of `fields` that asks for something.
    pub fn refuse(&self, fields: &[Unsupported]) -> Result<(), Error> {
        for (path, neutral) in fields {
            let value = self.at(path);
            if !value.is_null() && !neutral.iter().any(|text| same(value, text)) {
                let or_neutral = neutral.first().map(|value| format!(", or send {value}")).unwrap_or_default();
                return Err(Error::invalid(*path, format!("is not supported: leave it out{or_neutral}")));
            }
        }
        Ok(())
    }
}

/// Whether `value` is the JSON in `text`, with 1.0 the same as 1.
fn same(value: &Value, text: &str) -> bool {
    let other: Value = serde_json::from_str(text).expect("a neutral value is JSON");
    *value == other || (value.is_number() && value.as_f64() == other.as_f64())
}

pub(crate) fn required<T>(field: &str, value: Option<T>) -> Result<T, Error> {
    value.ok_or_else(|| Error::invalid(field, "is required"))
}
