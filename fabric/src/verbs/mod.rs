//! The vocabulary of verbs. Discriminants and bits are those of libibverbs, which the kernel's ABI fixes.

mod event;
mod name;
mod qp;
pub mod transition;
mod work;

pub use event::AsyncEvent;
pub use name::{Verb, VerbSet};
pub use qp::*;
pub use work::*;

/// Defines a `repr(u8)` enum with `ALL`, `from_code`, and `Display` by the given names.
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($variant:ident $(= $code:literal)? => $text:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[repr(u8)]
        pub enum $name {
            $($variant $(= $code)?,)+
        }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            /// The value with this discriminant.
            #[inline]
            pub fn from_code(code: u32) -> Option<Self> {
                $(if code == Self::$variant as u32 {
                    return Some(Self::$variant);
                })+
                None
            }

            /// The name that users know it by.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}
pub(crate) use coded;

/// The names of a set of flags, joined by `|`.
pub fn flag_names<F: bitflags::Flags>(flags: &F) -> String {
    let names: Vec<&str> = flags.iter_names().map(|(name, _)| name).collect();
    if names.is_empty() { "none".into() } else { names.join("|") }
}
