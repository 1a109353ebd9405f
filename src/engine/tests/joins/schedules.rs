//! The parallel protocol under many thread schedules. The scheduler reports any deadlock.

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, MaxSteps, Runner};
use winnow_engine::join::Kind::{self, *};

use crate::cases::{Dice, SET_OPERATIONS, narrow_range_case, random_case};
use crate::groups;
use crate::host::Setting;
use crate::model::{Case, Value, expected};
use crate::properties::assert_gives;

const CASES: u64 = 60;
const SCHEDULES: usize = 10;
/// Enough to spill at the least budget.
const MAX_ROWS: usize = 250;

fn holds_under_schedules(kinds: &[Kind], null_aware: bool) {
    holds_for_cases(kinds, |dice, kind| random_case(dice, kind, null_aware));
}

fn holds_for_cases(kinds: &[Kind], make: impl Fn(&mut Dice, Kind) -> Case) {
    for seed in 0..CASES {
        let mut dice = Dice::new(seed);
        let kind = dice.pick(kinds);
        let (mut case, rows) = (make(&mut dice, kind), dice.pick(&[40, MAX_ROWS]));
        case.inputs.iter_mut().for_each(|input| input.truncate(rows));
        let setting = Setting {
            shared_slabs: dice.pick(&[usize::MAX, usize::MAX, usize::MAX, 0, 2]),
            has_slow_reader: dice.pick(&[false, true]),
            is_drained: dice.pick(&[false, true]),
            probe_is_smaller: dice.pick(&[false, true]),
            ..Setting::new(dice.pick(&[2, 3, 4]), dice.pick(&[1, 200_000]))
        };
        let known = std::sync::Arc::new((expected(&case), case));
        explore(seed, move || assert_gives(&known.1, setting, &known.0));
    }
}

fn explore(seed: u64, test: impl Fn() + Clone + Send + Sync + 'static) {
    let mut config = Config::new();
    (config.max_steps, config.stack_size) = (MaxSteps::None, 1 << 20);
    // The first switches often. The second starves some threads, which makes them late in any phase.
    Runner::new(RandomScheduler::new_from_seed(seed, SCHEDULES), config.clone()).run(test.clone());
    Runner::new(PctScheduler::new_from_seed(seed, 8, SCHEDULES), config).run(test);
}

#[test]
fn each_group_is_finished_once_with_all_its_rows() {
    for seed in 0..CASES / 2 {
        let dice = &mut Dice::new(seed);
        let (rows, groups) = (dice.pick(&[40, MAX_ROWS]), dice.pick(&[3, 900]));
        let case = groups::random_case(dice, rows, groups, 9);
        let setting = Setting {
            shared_slabs: dice.pick(&[usize::MAX, usize::MAX, 0, 2]),
            has_slow_reader: dice.pick(&[false, true]),
            ..Setting::new(dice.pick(&[2, 3, 4]), dice.pick(&[1, 200_000]))
        };
        let known = std::sync::Arc::new((case.expected(), case));
        explore(seed, move || _ = groups::assert_gives(&known.1, setting, &known.0));
    }
}

#[test]
fn null_flags_are_final_before_the_first_row() {
    holds_under_schedules(&[Anti, Mark, ReverseAnti, ReverseMark], true);
}

#[test]
fn each_row_of_a_semi_join_comes_out_once() {
    holds_under_schedules(&[Semi, Anti, ReverseSemi, ReverseSemiPaired, ReverseSemiPaired, ReverseAnti], false);
}

#[test]
fn unmatched_rows_are_returned_once() {
    holds_under_schedules(&[Inner, ProbeOuter, BuildOuter, Full], false);
}

#[test]
fn no_count_is_lost() {
    holds_under_schedules(&SET_OPERATIONS, false);
}

#[test]
fn all_agree_on_whether_there_is_a_perfect_hash_table() {
    holds_for_cases(&SET_OPERATIONS, narrow_range_case);
}

/// One participant's rows decide the second input, while the others still hold rows of it.
#[test]
fn rows_of_one_input_never_count_for_the_next() {
    holds_for_cases(&[Intersect, IntersectAll], |dice, kind| {
        let mut case = narrow_range_case(dice, kind);
        let [common, other] = [1, 2].map(|int| vec![Value::Int(int); case.spec.keys.len()]);
        case.spec.split = vec![true; 3];
        case.inputs = [&common, &common, &other].map(|tuple| vec![tuple.clone(); MAX_ROWS]).into();
        case
    });
}
