//! Tests of what rests on PostgreSQL's internals, run inside a server by `cargo pgrx test`.

#[pgrx::pg_schema]
mod tests {
    use pgrx::prelude::*;

    use crate::expr::datum::Arena;
    use crate::expr::equality::{Equality, KeyEncoding};
    use crate::expr::numeric;
    use crate::pg::error::guard;

    fn value<T: FromDatum + IntoDatum>(sql: &str) -> T {
        Spi::get_one(sql).expect("the query runs").expect("a value")
    }

    #[pg_test]
    fn the_key_encoding_follows_the_operator_and_the_collation() {
        let encoding = |operator: &str, left: pg_sys::Oid, collation| {
            Equality::of(value(&format!("SELECT '{operator}'::regoperator::oid")), [left; 2], collation)
                .map(Equality::encoding)
        };
        let (none, c) = (pg_sys::InvalidOid, pg_sys::C_COLLATION_OID);
        assert!(encoding("=(int2, int8)", pg_sys::INT2OID, none) == Some(KeyEncoding::Integer(8)));
        assert!(encoding("=(text, text)", pg_sys::TEXTOID, c) == Some(KeyEncoding::String));
        assert!(encoding("=(name, text)", pg_sys::NAMEOID, c) == Some(KeyEncoding::Hashed));
        assert!(encoding("=(interval, interval)", pg_sys::INTERVALOID, none) == Some(KeyEncoding::Hashed));
        assert!(encoding("=(text, text)", pg_sys::TEXTOID, none).is_none());
        assert!(encoding("=(money, money)", pg_sys::MONEYOID, none).is_none());
        assert!(encoding("<(int4, int4)", pg_sys::INT4OID, none).is_none());
    }

    #[pg_test]
    fn numeric_keys_are_equal_just_when_the_numbers_are() {
        let long_one = format!("1.{}", "0".repeat(100));
        let numbers = [
            "0",
            "0.000",
            "1",
            "1.00",
            &long_one,
            "-1",
            "10000",
            "0.0001",
            "1e300",
            "-1e300",
            "1e-300",
            "NaN",
            "Infinity",
            "-Infinity",
        ];
        let key = |number: &str| {
            let datum = value::<AnyNumeric>(&format!("SELECT '{number}'::numeric")).into_datum().expect("a number");
            // SAFETY: the datum is a numeric that is not toasted.
            let stored = unsafe { pgrx::varlena::varlena_to_byte_slice(datum.cast_mut_ptr()) };
            numeric::key(stored, &mut [0; numeric::SHORT_KEY], &mut Arena::default()).to_vec()
        };
        for a in numbers {
            for b in numbers {
                assert_eq!(key(a) == key(b), value::<bool>(&format!("SELECT '{a}'::numeric = '{b}'")), "{a} and {b}");
            }
        }
    }

    #[pg_test]
    fn a_panic_under_a_guard_leaves_the_error_handlers_as_they_were() {
        // SAFETY: backends have one thread.
        let handler = || unsafe { pg_sys::PG_exception_stack };
        let before = handler();
        assert!(std::panic::catch_unwind(|| guard(|_| std::panic::resume_unwind(Box::new(())))).is_err());
        assert_eq!(handler(), before);
    }
}
