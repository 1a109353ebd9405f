//! How the values under an equality operator become keys.

use pgrx::pg_sys::{self, InvalidOid, Oid};
use serde::{Deserialize, Serialize};
use winnow_engine::rows::Field;

use super::containers::Elements;
use super::datum::Type;
use crate::pg::error::check_interrupts;
use crate::pg::executor::Function;
use crate::pg::{Pg, compat, sys};

/// A form in which equal values, and only those, have equal bytes. `Hashed` is the exception.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyEncoding {
    /// Passed by value, and equal as integers of this many bytes.
    Integer(u8),
    /// As a double, with one zero and one NaN.
    Float,
    Uuid,
    /// A fixed-length value with no padding.
    Raw,
    /// The contents of a variable-length value.
    String,
    /// The same, without trailing spaces.
    PaddedString,
    /// Sign, weight and digits, without the display scale.
    Numeric,
    /// The members in their stored order, with each number as a numeric's key.
    Jsonb,
    /// The bounds and the elements.
    Array(Elements),
    /// The operator family's hash. The operator then confirms each match.
    Hashed,
}

impl KeyEncoding {
    pub fn field(self) -> Field {
        match self {
            KeyEncoding::Integer(bytes) => Field::Word(bytes),
            KeyEncoding::Float => Field::Word(8),
            KeyEncoding::Hashed => Field::Word(4),
            KeyEncoding::Uuid => Field::Pair,
            _ => Field::Bytes,
        }
    }

    /// Whether values that are stored like this can be read as the encoding will read them.
    pub fn accepts(self, kind: Type) -> bool {
        match self {
            KeyEncoding::Integer(_) | KeyEncoding::Float => kind.by_value,
            KeyEncoding::Uuid => kind.len == 16,
            KeyEncoding::Raw => !kind.by_value,
            KeyEncoding::Hashed => true,
            _ => kind.len == -1,
        }
    }

    /// Whether equal values are also identical, so that a value can be recovered from its key.
    pub fn is_exact(self) -> bool {
        matches!(self, KeyEncoding::Integer(_) | KeyEncoding::Uuid | KeyEncoding::Raw | KeyEncoding::String)
    }

    /// Whether a value is its own key.
    pub fn is_own_key(self) -> bool {
        matches!(self, KeyEncoding::Integer(_) | KeyEncoding::Uuid | KeyEncoding::Raw)
    }

    /// Of making a key and hashing it, as a multiple of `cpu_operator_cost`.
    pub fn cost(self) -> f64 {
        match self {
            KeyEncoding::Integer(_) | KeyEncoding::Float | KeyEncoding::Uuid => 0.1,
            KeyEncoding::Raw | KeyEncoding::String | KeyEncoding::PaddedString | KeyEncoding::Numeric => 0.5,
            KeyEncoding::Jsonb | KeyEncoding::Array(_) => 0.8,
            KeyEncoding::Hashed => 1.5,
        }
    }

    /// The choice goes by the operator's function: a type can have several equalities.
    fn of(function: Oid, kind: Oid, is_bytewise_collation: &dyn Fn() -> bool) -> Self {
        use pg_sys::*;
        match function.to_u32() {
            F_BOOLEQ | F_CHAREQ => KeyEncoding::Integer(1),
            F_INT2EQ => KeyEncoding::Integer(2),
            F_INT4EQ | F_INT24EQ | F_INT42EQ | F_OIDEQ | F_DATE_EQ | F_ENUM_EQ => KeyEncoding::Integer(4),
            F_INT8EQ | F_INT28EQ | F_INT82EQ | F_INT48EQ | F_INT84EQ | F_TIME_EQ | F_TIMESTAMP_EQ
            | F_TIMESTAMPTZ_EQ => KeyEncoding::Integer(8),
            F_FLOAT4EQ | F_FLOAT8EQ | F_FLOAT48EQ | F_FLOAT84EQ => KeyEncoding::Float,
            F_UUID_EQ => KeyEncoding::Uuid,
            F_TIDEQ => KeyEncoding::Raw,
            F_BYTEAEQ => KeyEncoding::String,
            F_TEXTEQ if is_bytewise_collation() => KeyEncoding::String,
            F_BPCHAREQ if is_bytewise_collation() => KeyEncoding::PaddedString,
            F_NUMERIC_EQ => KeyEncoding::Numeric,
            F_JSONB_EQ => KeyEncoding::Jsonb,
            F_ARRAY_EQ => match sys::get_element_type(sys::getBaseType(kind)) {
                BOOLOID | INT2OID | INT4OID | INT8OID | DATEOID | TIMESTAMPOID | TIMESTAMPTZOID | UUIDOID => {
                    KeyEncoding::Array(Elements::Fixed)
                }
                TEXTOID | VARCHAROID if is_bytewise_collation() => KeyEncoding::Array(Elements::Strings),
                NUMERICOID => KeyEncoding::Array(Elements::Numerics),
                _ => KeyEncoding::Hashed,
            },
            _ => KeyEncoding::Hashed,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Equality {
    encoding: KeyEncoding,
    operator: Oid,
    function: Oid,
    collation: Oid,
    /// For the left and the right argument.
    types: [Oid; 2],
    hash_functions: [Oid; 2],
}

impl Equality {
    /// `None` unless the operator is strict and can be hashed for arguments of these types.
    pub fn of(operator: Oid, types: [Oid; 2], collation: Oid) -> Option<Self> {
        let [mut left, mut right] = [InvalidOid; 2];
        let function = sys::get_opcode(operator);
        let is_usable = sys::op_hashjoinable(operator, types[0])
            && sys::func_strict(function)
            && sys::get_op_hash_functions(operator, &mut left, &mut right)
            // Whether stock reports a conflict of collations depends on its plan.
            && (collation != InvalidOid || !sys::type_is_collatable(types[0]))
            // So does whether it checks the privilege: a merge join does not.
            && compat::may_execute(sys::GetUserId(), function);
        let encoding = is_usable.then(|| {
            KeyEncoding::of(function, types[0], &|| {
                collation != InvalidOid && sys::get_collation_isdeterministic(collation)
            })
        })?;
        let hash_is_unsound =
            encoding == KeyEncoding::Hashed && types.iter().any(|&kind| has_loose_name(kind, collation));
        (!hash_is_unsound).then_some(Self {
            encoding,
            operator,
            function,
            collation,
            types,
            hash_functions: [left, right],
        })
    }

    pub fn encoding(self) -> KeyEncoding {
        self.encoding
    }

    pub fn operator(self) -> Oid {
        self.operator
    }

    pub fn collation(self) -> Oid {
        self.collation
    }

    pub fn function(self) -> Oid {
        self.function
    }

    /// Whether every value has a key. A leakproof equality does not promise that: `hashoidvector` rejects some arrays.
    pub fn encodes_any_value(self) -> bool {
        use pg_sys::*;
        const TOTAL: [u32; 9] = [
            F_HASHTEXT,
            F_HASHBPCHAR,
            F_HASHNAME,
            F_HASHINET,
            F_HASHMACADDR,
            F_HASHMACADDR8,
            F_INTERVAL_HASH,
            F_TIMETZ_HASH,
            F_PG_LSN_HASH,
        ];
        let is_total = |hash: Oid| TOTAL.contains(&hash.to_u32()) || sys::get_func_leakproof(hash);
        self.encoding != KeyEncoding::Hashed || self.hash_functions.into_iter().all(is_total)
    }

    /// The hash function, if it is the same for both arguments and anyone may call it.
    pub fn common_hash(self) -> Option<Oid> {
        let [left, right] = self.hash_functions;
        (left == right && [left, self.function].iter().all(|&function| compat::may_execute(InvalidOid, function)))
            .then_some(left)
    }

    /// # Safety
    /// As for [`Function::new`].
    pub unsafe fn prepare<'e>(self) -> Function<'e> {
        // SAFETY: the caller vouches for it.
        unsafe { Function::new(self.function, &self.types, pg_sys::BOOLOID, self.collation) }
    }

    /// The hash function of the left or the right argument.
    ///
    /// # Safety
    /// As for [`Function::new`].
    pub unsafe fn prepare_hash<'e>(self, is_left: bool) -> Function<'e> {
        let side = usize::from(!is_left);
        // SAFETY: the caller vouches for it.
        unsafe { Function::new(self.hash_functions[side], &[self.types[side]], pg_sys::INT4OID, self.collation) }
    }
}

/// Whether the type is or contains a `name` under a nondeterministic collation. Its equality obeys
/// the collation and its hash does not, so `'User'::name = 'user'` can be true though the hashes differ.
fn has_loose_name(kind: Oid, collation: Oid) -> bool {
    let mut pending = vec![(kind, collation)];
    while let Some((kind, collation)) = pending.pop() {
        check_interrupts();
        let kind = sys::getBaseType(kind);
        let (element, range) = (sys::get_element_type(kind), sys::get_multirange_range(kind));
        // SAFETY: an entry of the type cache is never freed, and its descriptor is read before any other lookup.
        let descriptor =
            || unsafe { Pg::maybe((*sys::lookup_type_cache(kind, pg_sys::TYPECACHE_TUPDESC as i32)).tupDesc) };
        if kind == pg_sys::NAMEOID {
            if collation != InvalidOid && !sys::get_collation_isdeterministic(collation) {
                return true;
            }
        } else if let Some(part) = [element, range].into_iter().find(|&part| part != InvalidOid) {
            pending.push((part, collation));
        } else if sys::type_is_range(kind) {
            pending.push((sys::get_range_subtype(kind), sys::get_range_collation(kind)));
        } else if let Some(fields) = descriptor() {
            let fields = compat::attributes(fields).filter(|field| !field.attisdropped());
            pending.extend(fields.map(|field| (field.atttypid(), field.attcollation())));
        }
    }
    false
}
