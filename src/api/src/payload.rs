//! Making and reading a payload, which records and signals do alike.

/// For a type with `payload`, `payload_base64` and optional `headers`.
macro_rules! payload_makers {
    ($owner:ty) => {
        impl $owner {
            pub fn text(text: impl AsRef<str>) -> Self {
                Self {
                    payload: serde_json::value::to_raw_value(text.as_ref()).ok(),
                    ..Self::default()
                }
            }

            pub fn json(value: &impl serde::Serialize) -> serde_json::Result<Self> {
                Ok(Self {
                    payload: Some(serde_json::value::to_raw_value(value)?),
                    ..Self::default()
                })
            }

            /// JSON that is already text. It is checked, and kept digit for digit.
            pub fn raw_json(json: impl Into<String>) -> serde_json::Result<Self> {
                Ok(Self { payload: Some(RawValue::from_string(json.into())?), ..Self::default() })
            }

            pub fn bytes(bytes: impl AsRef<[u8]>) -> Self {
                let encoded = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes);
                Self { payload_base64: Some(encoded), ..Self::default() }
            }

            /// Adds a header.
            #[must_use]
            pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
                self.headers.get_or_insert_default().insert(name.into(), value.into());
                self
            }
        }
    };
}

/// For a type with `payload` and `payload_base64`.
macro_rules! payload_readers {
    ($owner:ty) => {
        impl $owner {
            /// The payload, if it is a string.
            pub fn text(&self) -> Option<String> {
                serde_json::from_str(self.payload.as_ref()?.get()).ok()
            }

            /// The payload as a `T`. Bytes are parsed as JSON too.
            pub fn json<T: serde::de::DeserializeOwned>(&self) -> serde_json::Result<T> {
                match &self.payload {
                    Some(payload) => serde_json::from_str(payload.get()),
                    None => serde_json::from_slice(&self.bytes()),
                }
            }

            /// The payload's bytes: a string's UTF-8, other JSON as it was sent, and none for `null`.
            pub fn bytes(&self) -> Vec<u8> {
                match (&self.payload, &self.payload_base64) {
                    (_, Some(encoded)) => {
                        base64::Engine::decode(&base64::prelude::BASE64_STANDARD, encoded)
                            .unwrap_or_default()
                    }
                    (Some(json), _) if json.get() != "null" => {
                        self.text().unwrap_or_else(|| json.get().to_owned()).into_bytes()
                    }
                    _ => Vec::new(),
                }
            }
        }
    };
}
