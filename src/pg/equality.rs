//! How the values under an equality operator become keys.

use super::error::check_interrupts;
use super::node::Pg;
use super::{compat, sys};
use pgrx::pg_sys::{self, InvalidOid, Oid};
use serde::{Deserialize, Serialize};
use winnow_engine::Field;

/// A form in which equal values, and only those, have equal bytes. `Hashed` is the exception.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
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
    /// The operator family's hash. The operator then confirms each match.
    Hashed,
}

impl Method {
    pub fn field(self) -> Field {
        match self {
            Method::Integer(bytes) => Field::Word(bytes),
            Method::Float => Field::Word(8),
            Method::Hashed => Field::Word(4),
            Method::Uuid => Field::Pair,
            Method::Raw | Method::String | Method::PaddedString | Method::Numeric => Field::Bytes,
        }
    }

    /// Whether equal values are also identical, so that a value can be recovered from its key.
    pub fn is_exact(self) -> bool {
        matches!(self, Method::Integer(_) | Method::Uuid | Method::Raw | Method::String)
    }

    /// The choice goes by the operator's function: a type can have several equalities.
    fn of(function: Oid, is_bytewise_collation: impl Fn() -> bool) -> Self {
        use pg_sys::*;
        match function.to_u32() {
            F_BOOLEQ | F_CHAREQ => Method::Integer(1),
            F_INT2EQ => Method::Integer(2),
            F_INT4EQ | F_INT24EQ | F_INT42EQ | F_OIDEQ | F_DATE_EQ | F_ENUM_EQ => Method::Integer(4),
            F_INT8EQ | F_INT28EQ | F_INT82EQ | F_INT48EQ | F_INT84EQ | F_TIME_EQ | F_TIMESTAMP_EQ
            | F_TIMESTAMPTZ_EQ => Method::Integer(8),
            F_FLOAT4EQ | F_FLOAT8EQ | F_FLOAT48EQ | F_FLOAT84EQ => Method::Float,
            F_UUID_EQ => Method::Uuid,
            F_TIDEQ => Method::Raw,
            F_BYTEAEQ => Method::String,
            F_TEXTEQ if is_bytewise_collation() => Method::String,
            F_BPCHAREQ if is_bytewise_collation() => Method::PaddedString,
            F_NUMERIC_EQ => Method::Numeric,
            _ => Method::Hashed,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Equality {
    pub method: Method,
    pub operator: Oid,
    pub function: Oid,
    pub collation: Oid,
    /// For the left and the right argument.
    pub types: [Oid; 2],
    pub hash_functions: [Oid; 2],
}

impl Equality {
    /// `None` unless the operator is strict and can be hashed for arguments of these types.
    pub fn of(operator: Oid, types: [Oid; 2], collation: Oid) -> Option<Self> {
        let [mut left, mut right] = [InvalidOid; 2];
        // SAFETY: these only read the catalogs.
        unsafe {
            let function = sys::get_opcode(operator);
            let is_usable = sys::op_hashjoinable(operator, types[0])
                && sys::func_strict(function)
                && sys::get_op_hash_functions(operator, &mut left, &mut right)
                // Whether stock reports a conflict of collations depends on its plan.
                && (collation != InvalidOid || !sys::type_is_collatable(types[0]))
                // So does whether it checks the privilege: a merge join does not.
                && compat::may_execute(sys::GetUserId(), function);
            let method = is_usable.then(|| {
                Method::of(function, || collation != InvalidOid && sys::get_collation_isdeterministic(collation))
            })?;
            let hash_is_unsound = method == Method::Hashed && types.iter().any(|&kind| has_loose_name(kind, collation));
            (!hash_is_unsound).then_some(Self {
                method,
                operator,
                function,
                collation,
                types,
                hash_functions: [left, right],
            })
        }
    }
}

/// Whether the type is or contains a `name` under a nondeterministic collation. Its equality obeys
/// the collation and its hash does not, so `'User'::name = 'user'` can be true though the hashes differ.
fn has_loose_name(kind: Oid, collation: Oid) -> bool {
    let mut pending = vec![(kind, collation)];
    while let Some((kind, collation)) = pending.pop() {
        check_interrupts();
        // SAFETY: these only read the catalogs.
        unsafe {
            let kind = sys::getBaseType(kind);
            let (element, range) = (sys::get_element_type(kind), sys::get_multirange_range(kind));
            if kind == pg_sys::NAMEOID {
                if collation != InvalidOid && !sys::get_collation_isdeterministic(collation) {
                    return true;
                }
            } else if let Some(part) = [element, range].into_iter().find(|&part| part != InvalidOid) {
                pending.push((part, collation));
            } else if sys::type_is_range(kind) {
                pending.push((sys::get_range_subtype(kind), sys::get_range_collation(kind)));
            } else if let Some(fields) =
                Pg::maybe((*sys::lookup_type_cache(kind, pg_sys::TYPECACHE_TUPDESC as i32)).tupDesc)
            {
                let fields = compat::attributes(fields).filter(|field| !field.attisdropped);
                pending.extend(fields.map(|field| (field.atttypid, field.attcollation)));
            }
        }
    }
    false
}
