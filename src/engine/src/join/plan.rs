//! A spec compiled for execution. It never changes, and is the same in every participant.

use super::kind::{Kind, Side};
use super::output::Output;
use super::spec::{MAX_INPUTS, MAX_KEYS, MatchCheck, NullRule, Spec};
use crate::hash::{Hasher, KeyShape, MAX_AXES};
use crate::rows::{Batch, Field, Layout, Member, Record};
use crate::runtime::Budget;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// For each participant.
    pub budget_bytes: usize,
    pub seed: u64,
    /// ANDed into every hash. Tests clear bits to cause collisions.
    pub hash_mask: u64,
    pub bloom_filter: bool,
    /// Every participant's caller takes rows at once and to the end, so others may wait for one that has returned some.
    pub is_drained: bool,
    /// The probe side gives its first rows without work that all participants should share.
    pub probe_starts_at_once: bool,
    /// The first probe input is expected to be smaller than the build side.
    pub probe_is_smaller: bool,
    /// False keeps a join from reading a probe batch first, which spares it the build side if there is none.
    pub may_peek: bool,
    /// A lone participant's inner, semi or anti join returns rows in the order of the probe side. If the table does not
    /// fit in memory, it gives up instead: see [`Join::has_left_probe_side`](super::Join::has_left_probe_side).
    pub keeps_order: bool,
}

/// The forms in which the rows of one side are stored.
pub(crate) struct Layouts {
    /// In partitions, in memory or on disk.
    pub keyed: Layout,
    /// Just the key, for a lookup.
    pub key_only: Layout,
    /// With no key, waiting to be returned.
    pub plain: Layout,
    /// With a key that may hold NULLs, for a null-aware join.
    pub partial_null: Layout,
}

pub struct Plan {
    pub(crate) spec: Spec,
    pub(crate) budget: Budget,
    pub(crate) hasher: Hasher,
    pub(crate) bloom_filter: bool,
    pub(crate) is_drained: bool,
    pub(crate) keeps_order: bool,
    /// The build side is not run if the first probe input is empty.
    pub(crate) peeks: bool,
    /// A reverse NOT IN that looks for a NULL at the start of its subquery, before it has read all its outer side.
    pub(crate) peeks_for_null: bool,
    layouts: [Layouts; 2],
    /// The probe side's rows with a link word, for when the sides are exchanged.
    pub(crate) linked_probe: Layout,
    /// Bit masks of the keys, by their NULL rule.
    pub(crate) strict_keys: u64,
    pub(crate) null_aware_keys: u64,
    /// A row that is NULL in all these keys matches every row, as in `(a, b) NOT IN (SELECT NULL, NULL)`.
    /// Zero if no row can.
    pub(crate) deciding_nulls: u64,
    /// A NULL may leave other keys to compare: `(1, 2) NOT IN (SELECT 3, NULL)` is true, but not with 1 for 3.
    pub(crate) has_partial_nulls: bool,
    /// The state word with a set operation's count.
    pub(crate) count_word: usize,
    /// The size of a cell, if this is a set operation whose groups could be kept in a perfect hash table.
    pub(crate) cell_bits: Option<u64>,
}

impl Plan {
    /// # Panics
    /// If the spec breaks one of the rules that its parts state.
    pub fn new(spec: Spec, tuning: Tuning) -> Self {
        assert!(spec.keys.len() <= MAX_KEYS && (2..=MAX_INPUTS).contains(&spec.split.len()));
        assert!(spec.split.len() == 2 || spec.kind.is_set_operation());
        assert!(spec.keys_are_consistent());
        let keys_with = |rule| spec.keys.iter().rev().fold(0, |mask, key| mask << 1 | u64::from(key.nulls == rule));
        let strict_keys = keys_with(NullRule::MatchesNothing);
        let null_aware_keys = keys_with(NullRule::MatchesAnything);
        let all_null_aware = null_aware_keys.count_ones() as usize == spec.keys.len();
        let deciding_nulls = if all_null_aware && spec.check != MatchCheck::Residual { null_aware_keys } else { 0 };
        let has_partial_nulls = null_aware_keys != 0 && deciding_nulls != 1;
        assert!(match spec.kind {
            Kind::Anti | Kind::Mark => true,
            Kind::ReverseAnti | Kind::ReverseMark => !has_partial_nulls,
            _ => null_aware_keys == 0,
        });

        let link_words = usize::from(is_linked(spec.kind, spec.check));
        let count_words = match spec.kind {
            Kind::IntersectAll => spec.split.len(),
            kind => usize::from(kind.is_set_operation()),
        };
        let mut layouts = [layouts(&spec, Side::Build, link_words + count_words), layouts(&spec, Side::Probe, 0)];
        if matches!(spec.kind, Kind::Intersect | Kind::Except) && link_words == 0 {
            layouts[0].keyed.tuck_payload(spec.split.len() as u32);
        }
        let mut linked_probe = layouts[1].keyed.clone();
        linked_probe.state = 1;
        let values = spec.sides.iter().map(|side| side.keys.len() + side.payload.len()).sum();
        Self {
            budget: Budget::new(tuning.budget_bytes, values, has_partial_nulls),
            hasher: Hasher::new(tuning.seed, tuning.hash_mask),
            bloom_filter: tuning.bloom_filter,
            is_drained: tuning.is_drained,
            keeps_order: tuning.keeps_order,
            peeks: tuning.may_peek
                && (!spec.kind.marks_build_rows()
                    || (tuning.probe_is_smaller && matches!(spec.kind, Kind::Intersect | Kind::IntersectAll))),
            peeks_for_null: spec.kind == Kind::ReverseAnti && null_aware_keys != 0 && tuning.probe_starts_at_once,
            linked_probe,
            layouts,
            strict_keys,
            null_aware_keys,
            deciding_nulls,
            has_partial_nulls,
            count_word: link_words,
            cell_bits: cell_bits(&spec),
            spec,
        }
    }

    pub fn key_shape(&self) -> KeyShape {
        KeyShape::of(&self.layouts[0].keyed.key)
    }

    /// The most rows in a batch.
    pub fn batch_rows(&self) -> usize {
        self.budget.batch_rows
    }

    /// The most bytes of strings that a batch should hold, if it has more than one row.
    pub fn batch_bytes(&self) -> usize {
        (self.budget.room / 4).min(256 << 10)
    }

    pub(crate) fn layouts(&self, side: Side) -> &Layouts {
        &self.layouts[side as usize]
    }

    pub(crate) fn needs_confirmation(&self) -> bool {
        self.spec.check != MatchCheck::Nothing
    }

    /// The build side is a set of integers, so it may be a bitmap.
    pub(crate) fn may_use_bitmap(&self) -> bool {
        matches!(self.spec.kind, Kind::Semi | Kind::Anti | Kind::Mark)
            && !self.needs_confirmation()
            && self.layouts[0].keyed.key.lone_word().is_some()
            && self.layouts[0].keyed.min_size() == 1
    }

    pub(crate) fn input_batch(&self, side: Side) -> Batch {
        let side = &self.spec.sides[side as usize];
        Batch::new(side.fields.len(), side.keys.iter().chain(&side.payload).copied(), self.budget.batch_rows)
    }

    pub(crate) fn payload_batch(&self, side: Side) -> Batch {
        let side = &self.spec.sides[side as usize];
        Batch::new(side.fields.len(), side.payload.iter().copied(), self.budget.batch_rows)
    }

    pub(crate) fn output(&self) -> Output {
        Output {
            len: 0,
            sides: [self.payload_batch(Side::Build), self.payload_batch(Side::Probe)],
            present: [false; 2],
            matched: vec![false; self.budget.batch_rows],
        }
    }

    /// Copies the payload columns of the chosen rows.
    pub(crate) fn gather(&self, side: Side, from: &Batch, rows: &[u32], to: &mut Batch) {
        let side = &self.spec.sides[side as usize];
        to.len = rows.len();
        for &column in &side.payload {
            to.columns[column].gather(&from.columns[column], rows, side.fields[column] == Field::Bytes);
        }
    }

    /// For each row, the mask of its NULL keys that have no ordinary equality. False if all are zero.
    pub(crate) fn null_masks(&self, side: Side, batch: &Batch, masks: &mut Vec<u64>) -> bool {
        masks.clear();
        for (index, &column) in self.spec.sides[side as usize].keys.iter().enumerate() {
            let column = &batch.columns[column];
            if column.has_nulls && (self.strict_keys | self.null_aware_keys) >> index & 1 == 1 {
                masks.resize(batch.len, 0);
                masks.iter_mut().zip(&column.nulls).for_each(|(mask, &null)| *mask |= u64::from(null) << index);
            }
        }
        !masks.is_empty()
    }
}

/// Whether rows with equal keys are kept apart and chained through their first state word.
pub(crate) fn is_linked(kind: Kind, check: MatchCheck) -> bool {
    check != MatchCheck::Nothing || !(kind.settles_probe_row_once() || kind.is_set_operation())
}

fn cell_bits(spec: &Spec) -> Option<u64> {
    let (build, inputs) = (&spec.sides[Side::Build as usize], spec.split.len() as u64);
    let bits = match spec.kind {
        Kind::Except => 1,
        Kind::Intersect => inputs.next_power_of_two(),
        Kind::ExceptAll => 64,
        Kind::IntersectAll => 64 * inputs,
        _ => return None,
    };
    let rows_are_integers = spec.keys.iter().all(|key| matches!(key.field, Field::Word(_)))
        && build.payload.iter().all(|column| build.keys.contains(column));
    (rows_are_integers && spec.check == MatchCheck::Nothing && (1..=MAX_AXES).contains(&spec.keys.len()))
        .then_some(bits)
}

fn layouts(spec: &Spec, side: Side, state: usize) -> Layouts {
    let side = &spec.sides[side as usize];
    let key = |nullable: fn(NullRule) -> bool| {
        let members = spec.keys.iter().zip(&side.keys);
        let members = members.map(|(key, &column)| Member { column, field: key.field, nullable: nullable(key.nulls) });
        Record::new(&members.collect::<Vec<_>>())
    };
    let payload = |left_out: &[usize]| {
        let columns = side.payload.iter().filter(|column| !left_out.contains(column));
        let members = columns.map(|&column| Member { column, field: side.fields[column], nullable: true });
        Record::new(&members.collect::<Vec<_>>())
    };
    let exact = key(|rule| rule == NullRule::MatchesNull);
    // A payload column that is also a key is read back from the key.
    Layouts {
        keyed: Layout::new(state, exact.clone(), payload(&side.keys)),
        key_only: Layout::new(0, exact, Record::new(&[])),
        plain: Layout::new(0, Record::new(&[]), payload(&[])),
        partial_null: Layout::new(0, key(|_| true), payload(&side.keys)),
    }
}
