//! Specs that would lead to reads outside a packed row are refused.

use winnow_engine::join::{Key, Kind, MatchCheck, NullRule, Plan, SideSpec, Spec, Tuning};
use winnow_engine::rows::Field;

fn compile(key_fields: &[Field], key_columns: [&[usize]; 2]) -> Plan {
    let keys = key_fields.iter().map(|&field| Key { field, nulls: NullRule::MatchesNothing }).collect();
    let sides =
        key_columns.map(|keys| SideSpec { fields: vec![Field::Word(8); 2], keys: keys.to_vec(), payload: Vec::new() });
    let tuning = Tuning {
        budget_bytes: 1 << 20,
        seed: 0,
        hash_mask: !0,
        bloom_filter: true,
        is_drained: false,
        probe_starts_at_once: false,
        probe_is_smaller: false,
        may_peek: true,
        keeps_order: false,
    };
    Plan::new(Spec { kind: Kind::Inner, keys, check: MatchCheck::Nothing, sides, split: vec![true; 2] }, tuning)
}

#[test]
fn a_column_may_be_two_integer_keys() {
    compile(&[Field::Word(4), Field::Word(8)], [&[0, 0], &[0, 1]]);
}

#[test]
#[should_panic(expected = "keys_are_consistent")]
fn a_side_may_not_lack_a_key() {
    compile(&[Field::Word(8); 2], [&[0, 1], &[0]]);
}

#[test]
#[should_panic(expected = "keys_are_consistent")]
fn a_column_may_not_be_both_an_integer_and_an_address() {
    compile(&[Field::Bytes, Field::Word(8)], [&[0, 0], &[0, 1]]);
}
