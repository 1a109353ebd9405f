//! What a grouping computes, and the plan that is compiled from that.

use crate::hash::{Hasher, KeyShape};
use crate::rows::{Field, Layout, Member, Record};
use crate::runtime::Budget;

/// Merges the values that the rows of a group have in some columns, and gives the result in the same columns.
///
/// So an input row is a group of one, and a group that was cut short by a lack of memory is an input row.
#[derive(Clone, Debug, PartialEq)]
pub enum Accumulator {
    /// The columns of these five are whole words with no NULL. A row that is not to count has a neutral value.
    Sum(usize),
    Least(usize),
    Greatest(usize),
    FloatSum(usize),
    SingleFloatSum(usize),
    /// The two words of a [`Decimal`](crate::rows::Decimal). What does not fit one is in `rest`, in the caller's form.
    DecimalSum {
        words: [usize; 2],
        rest: Option<usize>,
    },
    /// Keeps the values of the row that comes first when they are ordered by the first `compared` of the columns.
    Best {
        columns: Vec<usize>,
        compared: usize,
        later_wins_tie: bool,
    },
}

/// One grouping of all rows.
#[derive(Clone, Debug)]
pub struct Stage {
    /// Rows with equal bytes in these columns are a group. NULLs are equal.
    pub keys: Vec<usize>,
    /// No column may belong to two of them, or be a key too.
    pub accumulators: Vec<Accumulator>,
}

#[derive(Clone, Debug)]
pub struct Spec {
    /// For each column of a batch.
    pub fields: Vec<Field>,
    /// Each after the first groups the result of the one before. That is how `count(DISTINCT x)` is computed.
    pub stages: Vec<Stage>,
}

#[derive(Clone, Copy)]
pub struct Tuning {
    pub budget_bytes: usize,
    /// The columns that the caller holds for each row of a batch, beside those of the spec.
    pub other_values: usize,
    pub seed: u64,
    /// Tests clear bits of every hash, to make keys collide.
    pub hash_mask: u64,
}

pub(super) struct StagePlan {
    pub hasher: Hasher,
    /// Only the key, and a whole row as partitions hold it.
    pub keyed: Layout,
    pub whole: Layout,
    /// The key's column, if that is one integer.
    pub integer_key: Option<usize>,
    /// Each with the place of its first word in a group's state.
    pub accumulators: Vec<(Accumulator, usize)>,
    /// The state of a new group. It has at least one word.
    pub initial: Vec<u64>,
    pub columns: Vec<usize>,
}

pub struct Plan {
    pub(super) fields: Vec<Field>,
    pub(super) stages: Vec<StagePlan>,
    /// For each stage.
    pub(super) budget: Budget,
}

impl Accumulator {
    /// With whether each can be NULL.
    fn columns(&self) -> Vec<(usize, bool)> {
        use Accumulator::*;
        match *self {
            Sum(column) | Least(column) | Greatest(column) | FloatSum(column) | SingleFloatSum(column) => {
                vec![(column, false)]
            }
            DecimalSum { words, rest } => {
                words.into_iter().map(|column| (column, false)).chain(rest.map(|column| (column, true))).collect()
            }
            Best { ref columns, .. } => columns.iter().map(|&column| (column, true)).collect(),
        }
    }

    /// The word that changes no result, if it has just one column.
    pub fn neutral(&self) -> u64 {
        match self {
            Accumulator::Least(_) => i64::MAX as u64,
            Accumulator::Greatest(_) => i64::MIN as u64,
            Accumulator::FloatSum(_) => (-0f64).to_bits(),
            Accumulator::SingleFloatSum(_) => (-0f32).to_bits().into(),
            _ => 0,
        }
    }

    /// A word for each column. Those of `Best` are followed by a bit for each that says whether it is NULL.
    fn state_words(&self) -> usize {
        match self {
            Accumulator::Best { columns, .. } => columns.len() + columns.len().div_ceil(64),
            _ => self.columns().len(),
        }
    }
}

impl Plan {
    pub fn new(Spec { fields, stages }: Spec, tuning: Tuning) -> Self {
        let budget = Budget::new(tuning.budget_bytes / stages.len(), fields.len() + tuning.other_values, false);
        let member = |(column, nullable): (usize, bool)| Member { column, field: fields[column], nullable };
        let compile = |(number, Stage { keys, accumulators }): (u64, Stage)| {
            let key = Record::new(&Vec::from_iter(keys.iter().map(|&column| member((column, true)))));
            let values: Vec<Member> = accumulators.iter().flat_map(Accumulator::columns).map(member).collect();
            let mut initial = Vec::new();
            let accumulators = Vec::from_iter(accumulators.into_iter().map(|accumulator| {
                let place = initial.len();
                initial.resize(place + accumulator.state_words(), accumulator.neutral());
                (accumulator, place)
            }));
            initial.resize(initial.len().max(usize::from(key.fixed == 0)), 0);
            StagePlan {
                // A stage's input comes in the order of the hashes of the one before.
                hasher: Hasher::new(tuning.seed ^ number << 32, tuning.hash_mask),
                keyed: Layout::new(0, key.clone(), Record::new(&[])),
                whole: Layout::new(0, key, Record::new(&values)),
                integer_key: keys
                    .first()
                    .copied()
                    .filter(|&key| keys.len() == 1 && matches!(fields[key], Field::Word(_))),
                accumulators,
                initial,
                columns: keys.into_iter().chain(values.iter().map(|member| member.column)).collect(),
            }
        };
        let stages = (0..).zip(stages).map(compile).collect();
        Self { fields, stages, budget }
    }

    pub fn batch_rows(&self) -> usize {
        self.budget.batch_rows
    }

    /// About the most that the strings of one batch may take.
    pub fn batch_bytes(&self) -> usize {
        self.budget.batch_words * 8
    }

    /// `None` if the first stage has no key.
    pub fn key_shape(&self) -> Option<KeyShape> {
        Some(&self.stages[0].keyed.key).filter(|key| key.fixed > 0).map(KeyShape::of)
    }
}
