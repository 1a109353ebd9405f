//! Random joins, each grown from a seed.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use winnow_engine::join::{Key, Kind, MatchCheck, NullRule, SideSpec, Spec};
use winnow_engine::rows::Field;

use crate::model::{Case, Tuple, Value, value};

const FIELDS: [Field; 7] =
    [Field::Word(1), Field::Word(2), Field::Word(4), Field::Word(8), Field::Word(8), Field::Pair, Field::Bytes];

pub const SET_OPERATIONS: [Kind; 4] = [Kind::Intersect, Kind::IntersectAll, Kind::Except, Kind::ExceptAll];

#[derive(Clone)]
pub struct Dice(TestRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)))
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len() as u64) as usize]
    }

    pub fn under(&mut self, limit: usize) -> usize {
        self.below(limit as u64) as usize
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.0.next_u64() % limit
    }
}

/// `null_aware` asks for keys whose NULLs match anything.
pub fn random_case(dice: &mut Dice, kind: Kind, null_aware: bool) -> Case {
    let (is_set, is_reverse_null_aware) = (kind.is_set_operation(), null_aware && kind.settles_build_row_once());
    let key_count = if is_reverse_null_aware { 1 } else { dice.pick(&[usize::from(null_aware), 1, 1, 1, 2, 2, 3, 4]) };
    let keys: Vec<Key> = (0..key_count)
        .map(|index| {
            let nulls = match () {
                () if is_set => NullRule::MatchesNull,
                () if null_aware && (index == 0 || dice.below(4) > 0) => NullRule::MatchesAnything,
                () => dice.pick(&[NullRule::MatchesNothing, NullRule::MatchesNothing, NullRule::MatchesNull]),
            };
            Key { field: dice.pick(&FIELDS), nulls }
        })
        .collect();
    let check = match dice.below(4) {
        0 if key_count > 0 => MatchCheck::Keys,
        1 if !is_set && !is_reverse_null_aware => MatchCheck::Residual,
        _ => MatchCheck::Nothing,
    };
    // The columns: the keys, a payload, and the value that confirmation reads.
    let fields: Vec<Field> = keys.iter().map(|key| key.field).chain([dice.pick(&FIELDS), Field::Word(4)]).collect();
    let mut side = |is_returned: bool| {
        let payload = (0..=key_count).filter(|&column| is_returned && !(is_set && column == key_count));
        let mut payload: Vec<usize> = payload.filter(|_| dice.below(3) > 0).collect();
        payload.extend((check != MatchCheck::Nothing).then_some(key_count + 1));
        SideSpec { fields: fields.clone(), keys: (0..key_count).collect(), payload }
    };
    let sides = [side(!matches!(kind, Kind::Semi | Kind::Anti | Kind::Mark)), side(kind.emits_while_probing())];
    let input_count = if is_set { dice.pick(&[2, 2, 3, 4]) } else { 2 };
    let spec = Spec { kind, check, sides, split: (0..input_count).map(|_| dice.below(4) > 0).collect(), keys };

    let domain = dice.pick(&[1, 3, 12, 40, 400, 3000]);
    let spread = dice.pick(&[1, 1, 0x9e37_79b9_7f4a_7c15, 1 << 56]);
    // Many-to-many results must stay small enough for the model.
    let max_rows = if kind.returns_pairs() && (domain < 40 || key_count == 0) { 200 } else { 1200 };
    let inputs = (0..input_count)
        .map(|_| {
            let rows = dice.pick(&[0, 1, 20, max_rows / 3, max_rows, max_rows, max_rows]);
            let null_odds = dice.pick(&[u64::MAX, u64::MAX, 300, 8, 2]);
            (0..rows).map(|_| random_tuple(dice, &spec, domain, spread, null_odds)).collect()
        })
        .collect();
    Case { spec, inputs }
}

fn random_tuple(dice: &mut Dice, spec: &Spec, domain: u64, spread: u64, null_odds: u64) -> Tuple {
    let mut draw = |field: Field, domain: u64| {
        if dice.below(null_odds) == 0 { Value::Null } else { value(field, dice.below(domain), spread) }
    };
    let key_count = spec.keys.len();
    let mut tuple: Tuple =
        spec.keys.iter().enumerate().map(|(index, key)| draw(key.field, if index == 0 { domain } else { 4 })).collect();
    tuple.push(draw(spec.sides[0].fields[key_count], 1000));
    let checked = draw(Field::Word(4), 5);
    tuple.push(match spec.check {
        // The last key stands for a hash of this value, so they are NULL together.
        MatchCheck::Keys if tuple[key_count - 1] == Value::Null => Value::Null,
        MatchCheck::Keys if checked == Value::Null => Value::Int(0),
        _ => checked,
    });
    tuple
}

/// A set operation over a few integers that lie close together, which may drift, and may have an outlier.
pub fn narrow_range_case(dice: &mut Dice, kind: Kind) -> Case {
    let (width, input_count) = (dice.pick(&[1, 1, 2, 3, 4]), dice.pick(&[2, 2, 3, 5]));
    let mut side = || {
        let payload = (0..width).filter(|_| dice.below(8) > 0).collect();
        SideSpec { fields: vec![Field::Word(8); width], keys: (0..width).collect(), payload }
    };
    let sides = [side(), SideSpec { payload: Vec::new(), ..side() }];
    let keys = vec![Key { field: Field::Word(8), nulls: NullRule::MatchesNull }; width];
    let split = (0..input_count).map(|_| dice.below(4) > 0).collect();
    let origins: Vec<i64> =
        (0..width).map(|_| dice.pick(&[0, 1_000_000_007, i64::MIN + 2400, i64::MAX - 2400])).collect();
    let long_axis = dice.below(width as u64) as usize;
    let inputs = (0..input_count).map(|_| {
        let (rows, drift, scatter) = (dice.pick(&[20, 400, 1200]), dice.pick(&[-1, 0, 1]), dice.pick(&[2, 40, 1201]));
        let (null_odds, outlier_odds) = (dice.pick(&[u64::MAX, 50]), dice.pick(&[u64::MAX, u64::MAX, u64::MAX, 1000]));
        let mut value = |row: i64, axis: usize| match () {
            () if dice.below(null_odds) == 0 => Value::Null,
            () if dice.below(outlier_odds) == 0 => Value::Int(origins[axis] ^ (1 << 40)),
            () if axis == long_axis => Value::Int(origins[axis] + drift * row + dice.below(scatter) as i64),
            () => Value::Int(origins[axis] - dice.below(2) as i64),
        };
        (0..rows).map(|row| (0..width).map(|axis| value(row, axis)).collect()).collect()
    });
    Case { inputs: inputs.collect(), spec: Spec { kind, keys, check: MatchCheck::Nothing, sides, split } }
}
