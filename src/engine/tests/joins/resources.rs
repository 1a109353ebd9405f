//! What a join reads, holds and writes, beyond its answer.

use winnow_engine::join::{Key, Kind, MatchCheck, NullRule, SideSpec, Spec};
use winnow_engine::rows::Field;
use winnow_engine::runtime::Counter;

use crate::cases::SET_OPERATIONS;
use crate::host::{Setting, run};
use crate::model::{Case, Tuple, Value};

const SCRAMBLE: i64 = 0x1e37_79b9_7f4a_7c15;

fn ints(keys: impl IntoIterator<Item = i64>) -> Vec<Tuple> {
    keys.into_iter().map(|key| vec![Value::Int(key)]).collect()
}

fn sparse(keys: impl IntoIterator<Item = i64>) -> Vec<Tuple> {
    ints(keys.into_iter().map(|key| key.wrapping_mul(SCRAMBLE)))
}

fn case(kind: Kind, nulls: NullRule, build: Vec<Tuple>, probe: Vec<Tuple>) -> Case {
    let side = || SideSpec { fields: vec![Field::Word(8)], keys: vec![0], payload: vec![0] };
    let keys = vec![Key { field: Field::Word(8), nulls }];
    let spec = Spec { kind, keys, check: MatchCheck::Nothing, sides: [side(), side()], split: vec![true; 2] };
    Case { spec, inputs: vec![build, probe] }
}

fn not_in(build: Vec<Tuple>, probe: Vec<Tuple>) -> Case {
    case(Kind::Anti, NullRule::MatchesAnything, build, probe)
}

#[test]
fn keys_in_a_narrow_range_with_outliers_stay_in_a_bitmap() {
    let build = ints((-150_000..150_000).chain([i64::MIN, i64::MAX]));
    let probe = ints((149_000..151_000).chain([i64::MIN, i64::MAX, i64::MAX - 1]));
    for participants in [1, 3] {
        let outcome = run(&not_in(build.clone(), probe.clone()), Setting::new(participants, 512 << 10));
        assert_eq!(outcome.rows.len(), 1001);
        assert!(outcome.stats[Counter::BitmapRows] > 290_000);
        assert_eq!(outcome.stats[Counter::BytesWritten], 0);
    }
}

#[test]
fn a_set_operation_counts_a_narrow_range_in_a_perfect_hash_table() {
    let twice = |keys: std::ops::Range<i64>| ints(keys.clone().chain(keys).map(|key| key * 7 % 40_000));
    for (kind, rows) in SET_OPERATIONS.into_iter().zip([30_000, 30_000, 10_000, 50_000]) {
        let mut case = case(kind, NullRule::MatchesNull, twice(0..40_000), twice(0..30_000));
        case.inputs[1].truncate(30_000);
        for participants in [1, 3] {
            let outcome = run(&case, Setting::new(participants, 16 << 20));
            assert_eq!((outcome.rows.len(), outcome.stats[Counter::PerfectHashRows]), (rows, 80_000), "{kind:?}");
        }
        case.inputs[0].push(vec![Value::Int(i64::MAX)]);
        let outcome = run(&case, Setting::new(3, 16 << 20));
        let expected = rows + usize::from(matches!(kind, Kind::Except | Kind::ExceptAll));
        assert_eq!((outcome.rows.len(), outcome.stats[Counter::PerfectHashRows]), (expected, 0), "{kind:?}");
    }
}

#[test]
fn a_perfect_hash_table_stops_the_probe_once_nothing_is_left() {
    for kind in [Kind::Intersect, Kind::Except, Kind::ExceptAll] {
        let outcome = run(&case(kind, NullRule::MatchesNull, ints(0..300), ints(0..100_000)), Setting::new(1, 1 << 20));
        assert_eq!((outcome.stats[Counter::PerfectHashRows], outcome.stats[Counter::EarlyStops]), (300, 1), "{kind:?}");
        assert_eq!(outcome.rows.len(), if kind == Kind::Intersect { 300 } else { 0 });
    }
}

#[test]
fn a_deciding_null_stops_both_inputs() {
    let mut build = sparse(0..100_000);
    build[5] = vec![Value::Null];
    let outcome = run(&not_in(build, sparse(0..100_000)), Setting::new(1, 1 << 20));
    assert!(outcome.rows.is_empty());
    assert_eq!(outcome.stats[Counter::NullStops], 1);
    assert!(outcome.stats[Counter::BuildRows] + outcome.stats[Counter::ProbeRows] < 100);
}

#[test]
fn in_reverse_a_null_at_the_start_of_the_probe_side_stops_the_build() {
    let mut probe = sparse(0..100_000);
    probe[5] = vec![Value::Null];
    let reverse = |build| case(Kind::ReverseAnti, NullRule::MatchesAnything, build, probe.clone());
    let outcome = run(&reverse(sparse(-100_000..0)), Setting::new(1, 1 << 20));
    assert_eq!((outcome.rows.len(), outcome.stats[Counter::NullStops]), (0, 1));
    assert!(outcome.stats[Counter::BuildRows] + outcome.stats[Counter::ProbeRows] < 100);
    assert_eq!(run(&reverse(Vec::new()), Setting::new(1, 1 << 20)).stats[Counter::ProbeRows], 0);
}

#[test]
fn a_deciding_null_counts_after_a_spill() {
    let mut build = sparse(0..100_000);
    build.push(vec![Value::Null]);
    for participants in [1, 3] {
        let outcome = run(&not_in(build.clone(), sparse(-1000..0)), Setting::new(participants, 64 << 10));
        assert!(outcome.rows.is_empty() && outcome.stats[Counter::BytesWritten] > 0);
    }
}

#[test]
fn an_empty_probe_side_leaves_the_build_side_unread() {
    let outcome = run(&not_in(sparse(0..1000), Vec::new()), Setting::new(3, 1 << 20));
    assert_eq!(outcome.stats[Counter::BuildRows], 0);
}

#[test]
fn a_reverse_join_stops_once_every_build_row_has_matched() {
    let case = case(Kind::ReverseSemi, NullRule::MatchesNothing, sparse((0..200).map(|n| n % 50)), sparse(0..100_000));
    let outcome = run(&case, Setting::new(1, 1 << 20));
    assert_eq!(outcome.rows.len(), 200);
    assert!(outcome.stats[Counter::ProbeRows] < 1000);
}

#[test]
fn memory_follows_distinct_keys() {
    let outcome = run(&not_in(sparse((0..600_000).map(|n| n % 1000)), sparse(0..2000)), Setting::new(1, 1 << 20));
    assert_eq!(outcome.rows.len(), 1000);
    assert_eq!(outcome.stats[Counter::BytesWritten], 0);
}

#[test]
fn an_input_far_past_the_budget_stays_within_it() {
    const BUDGET: usize = 128 << 10;
    for (kind, participants) in [(Kind::Anti, 1), (Kind::Anti, 3), (Kind::Inner, 2), (Kind::ReverseSemi, 2)] {
        let case = case(kind, NullRule::MatchesNothing, sparse(0..400_000), sparse(200_000..600_000));
        let outcome = run(&case, Setting::new(participants, BUDGET));
        assert_eq!(outcome.rows.len(), 200_000);
        assert!(outcome.stats[Counter::BytesWritten] > 0);
        let peak = outcome.stats[Counter::PeakBytes] as usize;
        assert!(peak <= participants * BUDGET * 5 / 4, "{kind:?} counted {peak} bytes");
        assert!(outcome.peak_bytes <= BUDGET * 5 / 4, "{kind:?} held {} bytes", outcome.peak_bytes);
    }
}

#[test]
fn a_small_table_takes_little_of_a_large_budget() {
    for (rows, participants) in [(10, 1), (2000, 1), (2000, 3), (20_000, 1)] {
        let case = case(Kind::Inner, NullRule::MatchesNothing, sparse(0..rows), sparse(0..rows));
        let outcome = run(&case, Setting::new(participants, 1 << 30));
        assert_eq!(outcome.rows.len() as i64, rows);
        assert!(outcome.peak_bytes as i64 <= (256 << 10) + 80 * rows, "{rows} rows took {} bytes", outcome.peak_bytes);
    }
}

#[test]
fn a_filter_is_kept_while_it_rejects_and_dropped_when_it_does_not() {
    let join = |probe| {
        run(&case(Kind::Inner, NullRule::MatchesNothing, sparse(0..100_000), probe), Setting::new(2, 512 << 10))
    };
    let selective = join(sparse((100_000..405_000).map(|n| if n % 61 == 0 { n % 100_000 } else { n }))).stats;
    assert_eq!(selective[Counter::FilterDrops], 0);
    assert!(selective[Counter::FilterRejected] > 280_000);
    let useless = join(sparse(0..100_000)).stats;
    assert!(useless[Counter::FilterDrops] > 0);
    assert!(useless[Counter::FilterTested] < 20_000);
}

#[test]
fn nulls_in_every_column_do_not_make_the_disk_traffic_quadratic() {
    let rows = |count: i64, sign: i64| -> Vec<Tuple> {
        let value =
            |n: i64, null_at: i64| if n % 20 == null_at && sign > 0 { Value::Null } else { Value::Int(sign * n) };
        (1..=count).map(|n| vec![value(n, 0), value(n, 1)]).collect()
    };
    let written = |count: i64| {
        let mut case = not_in(rows(count, 1), rows(count, -1));
        case.spec.keys.push(case.spec.keys[0]);
        case.spec.sides.fill(SideSpec { fields: vec![Field::Word(8); 2], keys: vec![0, 1], payload: Vec::new() });
        let outcome = run(&case, Setting::new(1, 256 << 10));
        assert_eq!(outcome.rows.len() as i64, count);
        outcome.stats[Counter::BytesWritten]
    };
    assert!(written(200_000) < 8 * written(50_000));
}
