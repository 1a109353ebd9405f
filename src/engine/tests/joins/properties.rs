use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use winnow_engine::join::Kind;

use crate::cases::{Dice, SET_OPERATIONS, narrow_range_case, random_case};
use crate::host::{Setting, run};
use crate::model::{Case, ResultRow, expected, without_partners};

const TINY: usize = 1;
const ROOMY: usize = 4 << 20;

fn agrees_with_model(seed: u64, kinds: &[Kind], null_aware: bool) {
    let mut dice = Dice::new(seed);
    let kind = dice.pick(kinds);
    let case = random_case(&mut dice, kind, null_aware);
    agrees_in_every_setting(&mut dice, &case);
}

fn agrees_in_every_setting(dice: &mut Dice, case: &Case) {
    let expected = expected(case);
    for (budget_bytes, hash_mask) in [(ROOMY, !0), (TINY, !0), (40_000, !0), (ROOMY, 0), (TINY, 0)] {
        let setting = Setting {
            hash_mask,
            bloom_filter: dice.pick(&[true, true, false]),
            shared_slabs: dice.pick(&[usize::MAX, usize::MAX, usize::MAX, 0, 1, 3]),
            stagger: Duration::from_micros(dice.pick(&[0, 0, 100, 1000])),
            has_slow_reader: dice.pick(&[false, true]),
            is_drained: dice.pick(&[false, true]),
            probe_is_smaller: dice.pick(&[false, true]),
            ..Setting::new(dice.pick(&[1, 1, 2, 4]), budget_bytes)
        };
        assert_gives(case, setting, &expected);
    }
}

pub fn assert_gives(case: &Case, setting: Setting, expected: &[ResultRow]) {
    let outcome = run(case, setting);
    for mut rows in [Some(outcome.rows), outcome.rewound].into_iter().flatten() {
        without_partners(case, &mut rows);
        rows.sort();
        assert!(rows == expected, "{} rows for {}: {setting:?} {:?}", rows.len(), expected.len(), case.spec);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn not_in_agrees_with_nested_loops(seed: u64) {
        agrees_with_model(seed, &[Kind::Anti, Kind::Anti, Kind::Mark, Kind::ReverseAnti, Kind::ReverseMark], true);
    }

    #[test]
    fn semi_and_anti_joins_agree_with_nested_loops(seed: u64) {
        use Kind::*;
        agrees_with_model(seed, &[Semi, SemiPaired, Anti, Mark, ReverseSemi, ReverseSemiPaired, ReverseAnti, ReverseMark], false);
    }

    #[test]
    fn inner_and_outer_joins_agree_with_nested_loops(seed: u64) {
        agrees_with_model(seed, &[Kind::Inner, Kind::ProbeOuter, Kind::BuildOuter, Kind::Full], false);
    }

    #[test]
    fn set_operations_agree_with_nested_loops(seed: u64) {
        agrees_with_model(seed, &SET_OPERATIONS, false);
    }

    #[test]
    fn set_operations_on_integers_in_a_narrow_range_agree_with_nested_loops(seed: u64) {
        let mut dice = Dice::new(seed);
        let kind = dice.pick(&SET_OPERATIONS);
        let case = narrow_range_case(&mut dice, kind);
        agrees_in_every_setting(&mut dice, &case);
    }
}
