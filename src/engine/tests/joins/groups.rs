//! Groupings against a sorted map.

#![expect(clippy::disallowed_types, reason = "this does not run in a server")]

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use winnow_engine::group::{Accumulator, Grouping, Input, Operations, Plan, SharedState, Spec, Stage, Tuning};
use winnow_engine::rows::{Batch, Decimal, Field};
use winnow_engine::runtime::{Counter, Stats};

use crate::cases::Dice;
use crate::host::{Member, Participants, Setting, fill, thread, value_at};
use crate::meter;
use crate::model::{Tuple, Value};

// The columns of a row. Its keys come after these.
const SUM: usize = 0;
const LEAST: usize = 1;
/// Two words, and a rest that is the low and the high half of a wider integer.
const DECIMAL: usize = 2;
/// A string that starts with its length, so that it can be compared by its address, and a word that goes with it.
const LONGEST: usize = 5;
/// A value, and one for each that is not NULL.
const DISTINCT: usize = 7;
const KEYS: usize = 9;

pub struct Case {
    key_fields: Vec<Field>,
    has_distinct: bool,
    pub rows: Vec<Tuple>,
}

/// A group's sum, least value, exact total, longest string with its word, and count of distinct values.
type Totals = (i64, i64, (i128, i128), Tuple, i64);

fn int(value: &Value) -> i64 {
    if let Value::Int(int) = value { *int } else { 0 }
}

/// As a low part of 64 bits and a high part, which no sum of a test overflows.
fn wide(digits: i128) -> (i128, i128) {
    (digits & i128::from(u64::MAX), digits >> 64)
}

fn plus(a: (i128, i128), b: (i128, i128)) -> (i128, i128) {
    let (low, carry) = wide(a.0 + b.0);
    (low, a.1 + b.1 + carry)
}

fn rest_of(bytes: &[u8]) -> (i128, i128) {
    let [low, high] = bytemuck::pod_read_unaligned(bytes);
    (low, high)
}

fn total_of(row: &[Value]) -> (i128, i128) {
    let digits = wide(Decimal::from_words([DECIMAL, DECIMAL + 1].map(|column| int(&row[column]) as u64)).digits());
    if let Value::Bytes(rest) = &row[DECIMAL + 2] { plus(digits, rest_of(rest)) } else { digits }
}

pub fn random_case(dice: &mut Dice, rows: usize, groups: usize, longest: usize) -> Case {
    let shapes: [&[Field]; 6] = {
        use Field::*;
        [&[], &[Word(4)], &[Word(8)], &[Bytes], &[Pair, Word(2)], &[Word(4), Bytes]]
    };
    let (key_fields, is_skewed) = (dice.pick(&shapes).to_vec(), dice.pick(&[false, false, true]));
    let row = |number: usize| {
        let group = if is_skewed && !number.is_multiple_of(3) { 1 } else { dice.under(groups) };
        let digits = dice.pick(&[1, -7, 12_345, 1 << 118, -(1 << 118)]);
        let [low, high] = Decimal::new(digits, 0).expect("it fits").words().map(|word| Value::Int(word as i64));
        // The values that a group keeps grow as the rows go on.
        let length = number * longest / rows + dice.under(3);
        let string = [&(length as u64).to_ne_bytes()[..], &vec![7; length]].concat();
        let distinct = Some(dice.under(9) as i64).filter(|&value| value > 0);
        let mut values =
            vec![Value::Int(dice.under(1000) as i64), Value::Int(dice.under(1000) as i64 - 500), low, high];
        values.extend([
            Value::Null,
            Value::Bytes(string),
            if length.is_multiple_of(4) { Value::Null } else { Value::Int(length as i64) },
        ]);
        values.extend([distinct.map_or(Value::Null, Value::Int), Value::Int(distinct.is_some().into())]);
        values.extend(key_fields.iter().map(|field| match field {
            _ if group == 5 => Value::Null,
            Field::Word(2) => Value::Int(group as i64 % 3 - 1),
            Field::Word(_) => Value::Int(group as i64 - 9),
            Field::Pair => Value::Bytes((group as u128).to_le_bytes().into()),
            Field::Bytes => Value::Bytes(group.to_string().repeat(group % 4).into()),
        }));
        values
    };
    Case { rows: (0..rows).map(row).collect(), key_fields, has_distinct: dice.pick(&[false, false, true]) }
}

impl Case {
    fn spec(&self) -> Spec {
        let words = [Field::Word(8); 4].into_iter().chain([Field::Bytes, Field::Bytes]).chain([Field::Word(8); 3]);
        let stage = |count: Option<Accumulator>, extra_key: Option<usize>| Stage {
            keys: (KEYS..KEYS + self.key_fields.len()).chain(extra_key).collect(),
            accumulators: [
                Accumulator::Sum(SUM),
                Accumulator::Least(LEAST),
                Accumulator::DecimalSum { words: [DECIMAL, DECIMAL + 1], rest: Some(DECIMAL + 2) },
                Accumulator::Best { columns: vec![LONGEST, LONGEST + 1], compared: 1, later_wins_tie: false },
            ]
            .into_iter()
            .chain(count)
            .collect(),
        };
        let first = self.has_distinct.then(|| stage(Some(Accumulator::Greatest(DISTINCT + 1)), Some(DISTINCT)));
        let last = stage(self.has_distinct.then_some(Accumulator::Sum(DISTINCT + 1)), None);
        Spec {
            fields: words.chain(self.key_fields.iter().copied()).collect(),
            stages: first.into_iter().chain([last]).collect(),
        }
    }

    pub fn expected(&self) -> Vec<(Tuple, Totals)> {
        let mut groups: BTreeMap<&[Value], Vec<&Tuple>> = BTreeMap::new();
        self.rows.iter().for_each(|row| groups.entry(&row[KEYS..]).or_default().push(row));
        let totals = |rows: Vec<&Tuple>| {
            let length = |row: &&&Tuple| if let Value::Bytes(bytes) = &row[LONGEST] { bytes.len() } else { 0 };
            let values: BTreeSet<_> =
                rows.iter().map(|row| &row[DISTINCT]).filter(|&value| *value != Value::Null).collect();
            (
                rows.iter().map(|row| int(&row[SUM])).sum(),
                rows.iter().map(|row| int(&row[LEAST])).min().expect("a row"),
                rows.iter().map(|row| total_of(row)).fold((0, 0), plus),
                rows.iter().max_by_key(length).expect("a row")[LONGEST..DISTINCT].to_vec(),
                if self.has_distinct { values.len() as i64 } else { 0 },
            )
        };
        groups.into_iter().map(|(key, rows)| (key.to_vec(), totals(rows))).collect()
    }
}

struct Rows<'a> {
    case: &'a Case,
    cursor: &'a AtomicUsize,
    batch: Batch,
}

// SAFETY: addresses point into the case, which outlives the grouping.
unsafe impl Input for Rows<'_> {
    fn read(&mut self) -> Option<&Batch> {
        let limit = self.batch.columns[0].words.len();
        let rows = self.case.rows.get(self.cursor.fetch_add(limit, SeqCst)..).filter(|rows| !rows.is_empty())?;
        meter::counting(false, || fill(&mut self.batch, &Vec::from_iter(rows.iter().take(limit))));
        thread::yield_now();
        Some(&self.batch)
    }
}

struct Sums([i128; 2]);

impl Operations for Sums {
    unsafe fn compare(&mut self, column: usize, values: [Option<u64>; 2]) -> Ordering {
        assert_eq!(column, LONGEST);
        // SAFETY: each string starts with its length.
        let [a, b] = values.map(|value| unsafe { (value.expect("never NULL") as *const u64).read_unaligned() });
        b.cmp(&a)
    }

    fn word_order(&self, _: usize) -> Option<bool> {
        None
    }

    unsafe fn add(&mut self, rests: [Option<u64>; 2], decimal: Decimal) -> &[u8] {
        // SAFETY: a rest is what this function gave.
        let rests = rests
            .into_iter()
            .flatten()
            .map(|word| rest_of(unsafe { std::slice::from_raw_parts(word as *const u8, 32) }));
        self.0 = rests.fold(wide(decimal.digits()), plus).into();
        bytemuck::bytes_of(&self.0)
    }
}

/// Asserts that the grouping gives these groups, also after a rewind. Returns its counters, and the largest peak in bytes.
pub fn assert_gives(case: &Case, setting: Setting, expected: &[(Tuple, Totals)]) -> (Stats, usize) {
    let (Setting { participants, budget_bytes, hash_mask, .. }, spec) = (setting, case.spec());
    let plan = Plan::new(spec.clone(), Tuning { budget_bytes, other_values: 0, seed: 7, hash_mask });
    let (shared, cursor, peak_bytes) = (Participants::new(setting), AtomicUsize::new(0), AtomicUsize::new(0));
    let mut words = vec![0u64; SharedState::words(&plan, participants)];
    let address = words.as_mut_ptr() as usize;
    // SAFETY: the words are zeroed, and outlive the threads.
    let state = || unsafe { SharedState::at(address as *mut u64, &plan, participants) };
    let group_at = |batch: &Batch, row: usize| {
        let value = |column: usize| match batch.columns[column].is_used() && column != DISTINCT {
            true => value_at(batch, &spec.fields, column, row),
            false => Value::Null,
        };
        let row = Vec::from_iter((0..spec.fields.len()).map(value));
        let totals = (
            int(&row[SUM]),
            int(&row[LEAST]),
            total_of(&row),
            row[LONGEST..DISTINCT].to_vec(),
            int(&row[DISTINCT + 1]),
        );
        (row[KEYS..].to_vec(), totals)
    };
    let participate = |number: usize| {
        thread::sleep(setting.stagger * number as u32);
        let (mut member, width) = (Member::new(&shared), spec.fields.len());
        let mut rows = Rows { case, cursor: &cursor, batch: Batch::new(width, 0..width, plan.batch_rows()) };
        // SAFETY: this thread uses the grouping with one plan and host, which nothing else touches.
        let mut grouping = unsafe { Grouping::new(state()) };
        let mut drain = |grouping: &mut Grouping| {
            let mut groups = Vec::new();
            while meter::counting(true, || grouping.advance(&plan, &mut member, &mut rows, &mut Sums([0; 2]))) {
                if groups.is_empty() {
                    member.hand_over_first_row();
                }
                groups.extend((0..grouping.output().len).map(|row| group_at(grouping.output(), row)));
            }
            if groups.is_empty() {
                member.stop_being_silent();
            }
            groups
        };
        let groups = drain(&mut grouping);
        grouping.report();
        assert!(!grouping.rewind() || drain(&mut grouping) == groups);
        peak_bytes.fetch_max(meter::peak_bytes(), SeqCst);
        groups
    };
    let mut groups: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..participants).map(|number| scope.spawn(move || participate(number))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    groups.sort();
    assert!(groups == expected, "{} groups for {}: {setting:?} {spec:?}", groups.len(), expected.len());
    (state().stats(), peak_bytes.into_inner())
}

#[test]
fn groups_agree_with_the_model_in_every_setting() {
    let mut seen = Stats::default();
    for seed in 0..60 {
        let dice = &mut Dice::new(seed);
        let (rows, groups, longest) =
            (dice.pick(&[0, 1, 70, 1500, 1500]), dice.pick(&[1, 8, 300, 9999]), dice.pick(&[0, 20, 900]));
        let case = random_case(dice, rows, groups, longest);
        let expected = case.expected();
        for (budget_bytes, hash_mask) in [(4 << 20, !0), (1, !0), (60_000, !0), (4 << 20, 0), (1, 0)] {
            let setting = Setting {
                hash_mask,
                shared_slabs: dice.pick(&[usize::MAX, usize::MAX, usize::MAX, 0, 1, 3]),
                stagger: Duration::from_micros(dice.pick(&[0, 0, 100, 1000])),
                has_slow_reader: dice.pick(&[false, true]),
                ..Setting::new(dice.pick(&[1, 1, 2, 4]), budget_bytes)
            };
            seen.absorb(&assert_gives(&case, setting, &expected).0);
        }
    }
    for counter in [Counter::SpilledPartitions, Counter::Repartitions, Counter::BypassedRows] {
        assert!(seen[counter] > 0, "{counter:?}");
    }
}

/// Their keys come to be found in an array, which has to follow the range as that widens.
#[test]
fn many_rows_of_dense_integer_keys_agree_with_the_model() {
    let mut cases = (0..).map(Dice::new).filter_map(|mut dice| {
        let is_integer = matches!(random_case(&mut dice.clone(), 0, 1, 0).key_fields[..], [Field::Word(_)]);
        is_integer.then(|| random_case(&mut dice, 30_000, 3000, 0))
    });
    for (participants, budget_bytes) in [(1, 8 << 20), (2, 8 << 20), (1, 900_000), (1, 500_000)] {
        let mut case = cases.next().expect("there is no end");
        let distance = |row: &Tuple| int(&row[KEYS]).abs_diff(1000);
        case.rows.sort_by_key(|row| distance(row) / 400);
        assert_gives(&case, Setting::new(participants, budget_bytes), &case.expected());
    }
}

#[test]
fn a_hundred_times_the_budget_in_groups_stays_within_it() {
    const BUDGET: usize = 256 << 10;
    for seed in 0..6 {
        let dice = &mut Dice::new(seed);
        let case = random_case(dice, 200_000, 1 << 30, 60);
        let (stats, peak_bytes) = assert_gives(&case, Setting::new(dice.pick(&[1, 2]), BUDGET), &case.expected());
        assert!(case.key_fields.is_empty() || stats[Counter::BytesWritten] > 20 * BUDGET as u64);
        assert!(peak_bytes <= BUDGET * 5 / 4, "{peak_bytes} bytes for seed {seed}");
    }
}
