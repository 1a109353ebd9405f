//! The columns of the engine's batches: how each is filled, how it is merged, and what is made of it in the end.

use pgrx::pg_sys::{CustomScan, Node};
use winnow_engine::group::{self as engine, Accumulator, Stage};
use winnow_engine::rows::Field;

use super::function::{Function, Number};
use super::plan::scan_var;
use super::spread::Spread;
use super::{Call, Order, Spec};
use crate::expr::datum::Type;
use crate::expr::equality::{Equality, KeyEncoding};
use crate::expr::keys::KeyColumns;
use crate::expr::projection::Form;
use crate::node::plan::exprs_of;
use crate::pg::{Pg, sys};

/// What an expression's value becomes.
#[derive(Clone, Copy, PartialEq)]
pub enum Conversion {
    Copy,
    /// One, or zero for a NULL.
    Presence,
    /// Its word, or this one for a NULL.
    WordOr(u64),
    /// A double, from a real. A NULL gives the neutral word.
    Widen,
    /// One for a real or a double that is infinite or NaN.
    NotFinite {
        is_single: bool,
    },
    /// The two words of a decimal, in this column and the next. A numeric has a third, for the values that are no decimal.
    Decimal {
        is_numeric: bool,
    },
    /// The same two words for the square of a narrow integer.
    Square,
}

/// With several DISTINCT arguments, each batch is fed once for each of them, with NULL for the others.
#[derive(Clone, Copy, PartialEq)]
pub struct Load {
    pub column: usize,
    /// Its index in [`Layout::exprs`]. `None` is a value that is never NULL.
    pub expr: Option<usize>,
    pub conversion: Conversion,
    /// The only pass in which it has its values. `None` for every pass.
    pub pass: Option<usize>,
}

/// Where a column of the scan tuple comes from. The numbers are columns of the engine's output.
#[derive(Clone)]
pub enum Origin {
    Column(usize),
    /// The key of a string, from which that is made again.
    String(usize),
    /// A string that nobody reads. It is NULL.
    Unread,
    /// NULL if the count is zero.
    Word {
        value: usize,
        count: usize,
    },
    /// A sum of narrow integers, over a count.
    IntegerAverage {
        sum: usize,
        count: usize,
    },
    /// A sum, over a count if there is one.
    Decimal {
        sum: usize,
        has_rest: bool,
        count: Option<usize>,
    },
    Spread {
        spread: Spread,
        count: usize,
        sum: usize,
        squares: usize,
    },
    /// The result of GROUPING, by the number of the group's set.
    OfSet {
        set: usize,
        results: Vec<u64>,
    },
    Float {
        sum: usize,
        count: usize,
        not_finite: usize,
        is_single: bool,
        is_average: bool,
    },
}

/// An aggregate's argument.
#[derive(Clone, Copy)]
struct Argument<'e> {
    expr: Pg<'e, Node>,
    /// The pass of a DISTINCT one.
    distinct: Option<usize>,
}

#[derive(Default)]
pub struct Layout<'e> {
    /// What is computed of the child's rows.
    pub exprs: Vec<(Pg<'e, Node>, Form)>,
    pub loads: Vec<Load>,
    /// The keys of the groups, and then the DISTINCT arguments.
    pub keys: Vec<KeyColumns<'e>>,
    pub key_exprs: Vec<usize>,
    /// With grouping sets, one more key is the number of a row's set.
    pub set_column: Option<usize>,
    /// For each column that is compared.
    pub orders: Vec<(usize, Pg<'e, Node>, Order)>,
    /// For each returned column.
    pub origins: Vec<Origin>,
    pub fields: Vec<Field>,
    /// Each with whether its argument is DISTINCT, and the load of its first column.
    accumulators: Vec<(Accumulator, bool, Option<Load>)>,
    group_keys: usize,
}

impl<'e> Layout<'e> {
    pub fn new(scan: Pg<'e, CustomScan>, spec: &Spec, returned: &[usize]) -> Self {
        let mut this = Self { group_keys: spec.keys.len(), ..Self::default() };
        spec.keys.iter().for_each(|key| this.add_key(scan_var(scan, key.column), key.equality, None));
        let first_call = scan.custom_scan_tlist().len() - spec.calls.len();
        let first_test = first_call - spec.sets.tests.len();
        this.set_column = (!spec.sets.members.is_empty()).then(|| this.add_column(Field::Word(2)));
        let mut kept = Vec::new();
        for &(position, order) in &spec.order {
            let column = this.copy(scan_var(scan, position), None);
            this.orders.push((column, scan_var(scan, position), order));
            kept.push((position, column));
        }
        for &position in returned {
            let key = spec.keys.iter().position(|key| key.column == position).map(|index| &this.keys[index]);
            let origin = match (position.checked_sub(first_call), key) {
                (Some(call), _) => this.add_call(spec.calls[call], exprs_of(scan, 0).get(call).expect("an argument")),
                _ if position >= first_test => Origin::OfSet {
                    set: this.set_column.expect("GROUPING has sets"),
                    results: spec.sets.results(position - first_test),
                },
                (_, Some(key)) if key.equality.encoding() == KeyEncoding::String => Origin::String(key.key),
                (_, Some(key)) if key.equality.encoding().is_exact() => Origin::Column(key.key),
                (_, key) => {
                    let (known, value) = (kept.iter().find(|pair| pair.0 == position), key.map(|key| key.value));
                    Origin::Column(known.map(|pair| pair.1).unwrap_or_else(|| {
                        let column = value.unwrap_or_else(|| this.copy(scan_var(scan, position), None));
                        kept.push((position, column));
                        column
                    }))
                }
            };
            this.origins.push(origin);
        }
        if !kept.is_empty() {
            let columns = kept.into_iter().map(|(_, column)| column).collect();
            let best = Accumulator::Best { columns, compared: spec.order.len(), later_wins_tie: false };
            this.accumulators.push((best, false, None));
        }
        this
    }

    pub fn passes(&self) -> usize {
        (self.keys.len() - self.group_keys).max(1)
    }

    fn expr(&mut self, expr: Pg<'e, Node>, form: Form) -> usize {
        let known = self.exprs.iter().position(|known| known.1 == form && sys::equal(known.0, expr));
        known.unwrap_or_else(|| {
            self.exprs.push((expr, form));
            self.exprs.len() - 1
        })
    }

    fn add_column(&mut self, field: Field) -> usize {
        self.fields.push(field);
        self.fields.len() - 1
    }

    fn copy(&mut self, expr: Pg<'e, Node>, pass: Option<usize>) -> usize {
        let (column, expr) = (self.add_column(Type::of(expr.result_type()).field()), self.expr(expr, Form::Datums));
        self.loads.push(Load { column, expr: Some(expr), conversion: Conversion::Copy, pass });
        column
    }

    fn add_key(&mut self, expr: Pg<'e, Node>, equality: Equality, pass: Option<usize>) {
        let (encoding, kind, value) = (equality.encoding(), Type::of(expr.result_type()), self.copy(expr, pass));
        assert!(encoding.accepts(kind) && encoding != KeyEncoding::Hashed);
        let key = if encoding.is_own_key() { value } else { self.add_column(encoding.field()) };
        let index = self.expr(expr, Form::Datums);
        self.key_exprs.push(index);
        self.keys.push(KeyColumns {
            equality,
            is_left: true,
            is_strict: false,
            expr: None,
            value,
            kind,
            key,
            scale: None,
        });
    }

    /// Returns the first column of an accumulator over this conversion. Calls that need the same one share it.
    fn accumulate(&mut self, argument: Argument<'e>, conversion: Conversion, make: fn(usize) -> Accumulator) -> usize {
        let is_constant = argument.expr.cast::<pgrx::pg_sys::Const>().is_some_and(|constant| !constant.constisnull());
        let expr = match conversion {
            Conversion::Presence if is_constant => None,
            Conversion::Decimal { is_numeric: true } => Some(self.expr(argument.expr, Form::Decimals)),
            _ => Some(self.expr(argument.expr, Form::Datums)),
        };
        self.accumulate_load(expr, argument, conversion, make)
    }

    fn accumulate_load(
        &mut self,
        expr: Option<usize>,
        argument: Argument,
        conversion: Conversion,
        make: fn(usize) -> Accumulator,
    ) -> usize {
        let (is_distinct, pass) = (argument.distinct.is_some(), argument.distinct.or(Some(0)));
        let load = |column: usize| Load { column, expr, conversion, pass };
        let known = self.accumulators.iter().find_map(|(accumulator, known_is_distinct, known)| {
            let column = known.as_ref()?.column;
            (*known == Some(load(column)) && *accumulator == make(column) && *known_is_distinct == is_distinct)
                .then_some(column)
        });
        known.unwrap_or_else(|| {
            let column = self.add_column(Field::Word(8));
            self.fields.extend(match conversion {
                Conversion::Decimal { is_numeric: true } => &[Field::Word(8), Field::Bytes][..],
                Conversion::Decimal { .. } | Conversion::Square => &[Field::Word(8)],
                _ => &[],
            });
            self.loads.push(load(column));
            self.accumulators.push((make(column), is_distinct, Some(load(column))));
            column
        })
    }

    fn word(&mut self, argument: Argument<'e>, make: fn(usize) -> Accumulator) -> usize {
        self.accumulate(argument, Conversion::WordOr(make(0).neutral()), make)
    }

    /// It counts a numeric that is added up by its decimals, so that the expression is not computed in both forms.
    fn count(&mut self, argument: Argument<'e>, number: Option<Number>) -> usize {
        if number != Some(Number::Numeric) {
            return self.accumulate(argument, Conversion::Presence, Accumulator::Sum);
        }
        let expr = self.expr(argument.expr, Form::Decimals);
        self.accumulate_load(Some(expr), argument, Conversion::Presence, Accumulator::Sum)
    }

    fn add_call(&mut self, call: Call, expr: Pg<'e, Node>) -> Origin {
        use Accumulator::*;
        let distinct = call.distinct.map(|equality| {
            let index = self.expr(expr, Form::Datums);
            self.key_exprs[self.group_keys..].iter().position(|&known| known == index).unwrap_or_else(|| {
                let pass = self.keys.len() - self.group_keys;
                self.add_key(expr, equality, Some(pass));
                pass
            })
        });
        let (argument, is_average) = (Argument { expr, distinct }, matches!(call.function, Function::Average(_)));
        match call.function {
            Function::Count => Origin::Column(self.count(argument, None)),
            Function::Least => Origin::Word { value: self.word(argument, Least), count: self.count(argument, None) },
            Function::Greatest => {
                Origin::Word { value: self.word(argument, Greatest), count: self.count(argument, None) }
            }
            Function::Sum(Number::Narrow) => {
                Origin::Word { value: self.word(argument, Sum), count: self.count(argument, None) }
            }
            Function::Average(Number::Narrow) => {
                Origin::IntegerAverage { sum: self.word(argument, Sum), count: self.count(argument, None) }
            }
            Function::Sum(number) | Function::Average(number) if matches!(number, Number::Bigint | Number::Numeric) => {
                let is_numeric = number == Number::Numeric;
                let make: fn(usize) -> Accumulator = match is_numeric {
                    true => |low| DecimalSum { words: [low, low + 1], rest: Some(low + 2) },
                    false => |low| DecimalSum { words: [low, low + 1], rest: None },
                };
                let sum = self.accumulate(argument, Conversion::Decimal { is_numeric }, make);
                Origin::Decimal {
                    sum,
                    has_rest: is_numeric,
                    count: is_average.then(|| self.count(argument, Some(number))),
                }
            }
            Function::Sum(number) | Function::Average(number) => {
                let is_single = number == Number::Single;
                let sum = match (is_single, is_average) {
                    (true, true) => self.accumulate(argument, Conversion::Widen, FloatSum),
                    (true, false) => self.word(argument, SingleFloatSum),
                    (false, _) => self.word(argument, FloatSum),
                };
                let not_finite = self.accumulate(argument, Conversion::NotFinite { is_single }, Sum);
                Origin::Float {
                    sum,
                    count: self.count(argument, None),
                    not_finite,
                    is_single: is_single && !is_average,
                    is_average,
                }
            }
            Function::Spread(spread) => Origin::Spread {
                spread,
                count: self.count(argument, None),
                sum: self.word(argument, Sum),
                squares: self
                    .accumulate(argument, Conversion::Square, |low| DecimalSum { words: [low, low + 1], rest: None }),
            },
            Function::First { order, later_wins_tie } => {
                let column = self.copy(expr, Some(0));
                self.orders.push((column, expr, order));
                self.accumulators.push((Best { columns: vec![column], compared: 1, later_wins_tie }, false, None));
                Origin::Column(column)
            }
        }
    }

    /// With DISTINCT arguments, a first stage groups by those too. Its rows all have the same value for such a call.
    pub fn engine_spec(&self) -> engine::Spec {
        let keys = |count: usize| self.keys[..count].iter().map(|key| key.key).chain(self.set_column).collect();
        let all = self.accumulators.iter();
        let once = all.clone().flat_map(|(accumulator, is_distinct, _)| match *accumulator {
            Accumulator::Sum(column) if *is_distinct => vec![Accumulator::Greatest(column)],
            Accumulator::DecimalSum { words, .. } if *is_distinct => words.map(Accumulator::Greatest).to_vec(),
            _ => vec![accumulator.clone()],
        });
        let first = (self.keys.len() > self.group_keys)
            .then(|| Stage { keys: keys(self.keys.len()), accumulators: once.collect() });
        let last = Stage { keys: keys(self.group_keys), accumulators: all.map(|known| known.0.clone()).collect() };
        engine::Spec { fields: self.fields.clone(), stages: first.into_iter().chain([last]).collect() }
    }
}
