//! The rules that all wire types follow, stated once.

/// What a client sends. A field that the server does not know is an error.
macro_rules! requests {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[serde(deny_unknown_fields, expecting = "an object")]
        #[non_exhaustive]
        $item
    )*};
}

/// A query string.
macro_rules! queries {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
        #[serde(deny_unknown_fields)]
        #[non_exhaustive]
        $item
    )*};
}

/// What the server sends. A field that an older client does not know is ignored.
macro_rules! responses {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[non_exhaustive]
        $item
    )*};
}

/// A chainable setter for each optional field. Those after the `;` take anything that converts.
macro_rules! setters {
    ($owner:ty { $($field:ident: $type:ty),* $(; $($loose:ident: $target:ty),*)? }) => {
        impl $owner {
            $(
                #[doc = concat!("Sets `", stringify!($field), "`.")]
                #[must_use]
                pub fn $field(self, $field: $type) -> Self {
                    Self { $field: Some($field), ..self }
                }
            )*
            $($(
                #[doc = concat!("Sets `", stringify!($loose), "`.")]
                #[must_use]
                pub fn $loose(self, $loose: impl Into<$target>) -> Self {
                    Self { $loose: Some($loose.into()), ..self }
                }
            )*)?
        }
    };
}

/// An enum of words, read in any letter case and with `-` and `_` alike. With `else`, a word from
/// a newer server reads as that variant.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal,)+ } $(else $fallback:ident)?) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$about])* #[serde(rename = $word)] #[cfg_attr(feature = "openapi", schema(rename = $word))] $variant,)+
        }

        impl $name {
            /// The value as it is written on the wire.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::UnknownValue;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let found = [$(Self::$variant),+].into_iter().find(|it| $crate::macros::is_same_word(it.as_str(), text));
                found$(.or(Some(Self::$fallback)))?.ok_or_else(|| {
                    let shown: String = text.chars().take(64).collect();
                    $crate::UnknownValue(format!("{shown:?} is not one of {}", [$($word),+].join(", ")))
                })
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) fn is_same_word(word: &str, text: &str) -> bool {
    let plain = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    word.bytes().map(plain).eq(text.bytes().map(plain))
}

/// Builds a wire type from outside this crate, where `#[non_exhaustive]` forbids a literal.
#[doc(hidden)]
#[macro_export]
macro_rules! build {
    ($type:ty { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        let mut built = <$type>::default();
        $(built.$field = $crate::build!(@value $field $($value)?);)*
        built
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
}
