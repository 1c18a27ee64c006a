//! Integer types that hold expert ids.

use std::ops::RangeInclusive;

use bytemuck::Pod;

/// The id that fills a missing row.
pub const MISSING: i16 = -1;

pub trait Id: Pod + Ord + Into<i128> + Send + Sync {
    const TYPE: IdType;
    const MIN: Self;
    const MAX: Self;
    /// Keeps the low bits. Callers check the range.
    fn from_i16(id: i16) -> Self;
    /// Keeps the low bits. Callers check the range.
    fn to_i16(self) -> i16;
}

/// The ids that may be stored as `D`, for a model whose last expert is `highest`.
pub fn valid_ids<D: Id>(highest: i128) -> RangeInclusive<i128> {
    i128::from(MISSING).max(D::MIN.into())..=highest.min(D::MAX.into())
}

macro_rules! id_types {
    ($($variant:ident $int:ident $name:literal $descr:literal),+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum IdType { $($variant),+ }

        impl IdType {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// numpy's name for the type.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            /// The type as a `.npy` header spells it.
            pub fn descr(self) -> &'static str {
                match self { $(Self::$variant => $descr),+ }
            }

            pub fn width(self) -> usize {
                match self { $(Self::$variant => size_of::<$int>()),+ }
            }
        }

        $(impl Id for $int {
            const TYPE: IdType = IdType::$variant;
            const MIN: Self = $int::MIN;
            const MAX: Self = $int::MAX;
            fn from_i16(id: i16) -> Self { id as Self }
            fn to_i16(self) -> i16 { self as i16 }
        })+
    };
}

id_types!(
    I8 i8 "int8" "|i1", U8 u8 "uint8" "|u1", I16 i16 "int16" "<i2", U16 u16 "uint16" "<u2",
    I32 i32 "int32" "<i4", U32 u32 "uint32" "<u4", I64 i64 "int64" "<i8", U64 u64 "uint64" "<u8"
);

/// Evaluates `$body` with `$int` as the Rust type of an [`IdType`].
macro_rules! with_id_type {
    ($id_type:expr, $int:ident => $body:expr) => {
        $crate::model::ids::with_id_type!(@arms $id_type, $int, $body,
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64)
    };
    (@arms $id_type:expr, $int:ident, $body:expr, $($variant:ident $concrete:ty),+) => {
        match $id_type {
            $($crate::IdType::$variant => {
                type $int = $concrete;
                $body
            })+
        }
    };
}
pub(crate) use with_id_type;

impl IdType {
    /// The types that a result can have.
    pub const STORED: &[Self] = &[Self::I16, Self::U8];

    /// Finds `name` among `allowed`, or says what was expected.
    pub fn parse(name: &[u8], allowed: &[Self]) -> crate::Result<Self> {
        allowed.iter().copied().find(|id_type| id_type.name().as_bytes() == name).ok_or_else(|| {
            let names: Vec<_> = allowed.iter().map(|id_type| id_type.name()).collect();
            let (names, got) = (names.join(" or "), crate::model::error::quoted(name));
            crate::error!(Format, "dtype must be {names}, got {got}")
        })
    }
}
