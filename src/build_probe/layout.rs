//! Which columns a node reads, computes and stores, worked out from its plan.
//!
//! A side's batch starts with its child's columns. Computed values and the
//! encoded forms of keys come after them.

use pgrx::pg_sys::{CustomScan, FuncExpr, Node, Plan, PlanState};
use winnow_engine::join::{self as engine, Keep, Key, Kind, MatchCheck, Side, SideSpec};
use winnow_engine::rows::Field;

use super::{Exprs, KeySpec, Spec};
use crate::expr::datum::Type;
use crate::expr::equality::KeyEncoding;
use crate::expr::keys::KeyColumns;
use crate::expr::tree::WIDENINGS;
use crate::expr::{scan_column, scan_columns};
use crate::pg::Pg;
use crate::scan::Wanted;

/// Where a column of the node's scan tuple comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Column(Side, usize),
    /// A key column of the build side, from which the value is made again: a string, or a numeric with a column of scales.
    Key(usize, Option<usize>),
    /// True if the row has a match, and NULL if not.
    Mark,
    Null,
}

#[derive(Default)]
pub struct SideLayout<'e> {
    pub wanted: Vec<Wanted>,
    pub keys: Vec<KeyColumns<'e>>,
    /// The scan tuple's columns that key expressions read, each with its column in the batch.
    pub key_inputs: Vec<(usize, usize)>,
    types: Vec<Type>,
    spec: SideSpec,
}

impl<'e> SideLayout<'e> {
    /// Columns past `width` are ignored.
    fn new(child: Pg<Plan>, width: usize) -> Self {
        let types: Vec<Type> =
            child.targetlist().iter().take(width).map(|entry| Type::of(entry.expr().result_type())).collect();
        let spec = SideSpec { fields: types.iter().map(|kind| kind.field()).collect(), ..SideSpec::default() };
        Self { types, spec, ..Self::default() }
    }

    fn want(&mut self, column: usize, is_key: bool) {
        match self.wanted.iter_mut().find(|wanted| wanted.source == column) {
            Some(wanted) => wanted.is_key |= is_key,
            None => self.wanted.push(Wanted { source: column, target: column, kind: self.types[column], is_key }),
        }
    }

    fn add_payload(&mut self, column: usize) {
        if column < self.types.len() {
            self.want(column, false);
        }
        if !self.spec.payload.contains(&column) {
            self.spec.payload.push(column);
        }
    }

    fn add_column(&mut self, field: Field) -> usize {
        self.spec.fields.push(field);
        self.spec.fields.len() - 1
    }

    /// The value is a column of the child, or else an expression.
    fn add_key(&mut self, spec: &KeySpec, side: Side, value: Result<usize, Pg<'e, Node>>) {
        let (equality, encoding) = (spec.equality, spec.equality.encoding());
        let (expr, value, kind) = match value {
            Ok(column) => {
                self.want(column, true);
                (None, column, self.types[column])
            }
            Err(expr) => {
                let kind = Type::of(expr.result_type());
                (Some(expr), self.add_column(kind.field()), kind)
            }
        };
        assert!(encoding.accepts(kind));
        let key = if encoding.is_own_key() { value } else { self.add_column(encoding.field()) };
        if encoding == KeyEncoding::Hashed {
            self.add_payload(value);
        }
        self.spec.keys.push(key);
        self.keys.push(KeyColumns {
            equality,
            is_left: spec.build_is_left == (side == Side::Build),
            is_strict: spec.nulls == engine::NullRule::MatchesNothing,
            expr,
            value,
            kind,
            key,
            scale: None,
        });
    }
}

pub struct Layout<'e> {
    pub sides: [SideLayout<'e>; 2],
    /// For each column of the scan tuple.
    pub origins: Vec<Origin>,
}

impl<'e> Layout<'e> {
    pub fn new(scan: Pg<'e, CustomScan>, spec: &Spec, children: &[Pg<PlanState>], returned: &[usize]) -> Self {
        let mut inputs = spec.input_children();
        // The sides of a set operation must have the same columns, but on older servers some inputs have a flag too.
        let width = if spec.kind.is_set_operation() { spec.keys.len() } else { usize::MAX };
        let sides = [(); 2].map(|()| SideLayout::new(children[inputs.next().expect("two inputs")].plan(), width));
        let mut this = Self { sides, origins: Vec::new() };
        if spec.kind.is_set_operation() {
            this.lay_out_set_operation(spec, scan.custom_scan_tlist().len(), returned);
        } else {
            this.lay_out_join(spec, Exprs::of(scan), returned);
        }
        this
    }

    fn lay_out_set_operation(&mut self, spec: &Spec, width: usize, returned: &[usize]) {
        self.origins = vec![Origin::Null; width];
        for (column, key) in spec.keys.iter().enumerate() {
            let encoding = key.equality.encoding();
            [Side::Build, Side::Probe]
                .into_iter()
                .for_each(|side| self.sides[side as usize].add_key(key, side, Ok(column)));
            let [build, probe] = &mut self.sides;
            if returned.contains(&column) && matches!(encoding, KeyEncoding::String | KeyEncoding::Numeric) {
                let scale = (encoding == KeyEncoding::Numeric)
                    .then(|| [&mut *build, probe].map(|side| side.add_column(Field::Word(2)))[0]);
                let key = build.keys[column].key;
                (self.origins[column], build.keys[column].scale) = (Origin::Key(key, scale), scale);
                scale.into_iter().chain([key]).for_each(|column| build.add_payload(column));
            } else if returned.contains(&column) {
                self.origins[column] = Origin::Column(Side::Build, column);
                build.add_payload(column);
            }
        }
    }

    /// The scan tuple is the first child's columns, then the second's.
    fn lay_out_join(&mut self, spec: &Spec, exprs: Exprs<'e>, returned: &[usize]) {
        let order = if spec.build_child == 0 { [Side::Build, Side::Probe] } else { [Side::Probe, Side::Build] };
        for side in order {
            self.origins.extend((0..self.sides[side as usize].types.len()).map(|column| Origin::Column(side, column)));
        }
        let column_at = |position: usize| match self.origins[position] {
            Origin::Column(side, column) => (side, column),
            _ => unreachable!("a join's columns are its children's"),
        };
        for ((side, exprs), which) in self.sides.iter_mut().zip(exprs.keys).zip([Side::Build, Side::Probe]) {
            for (key, expr) in spec.keys.iter().zip(exprs.iter()) {
                let encoding = key.equality.encoding();
                let value = plain_column(expr, encoding).map(|position| column_at(position).1).ok_or(expr);
                for position in value.err().map_or(Vec::new(), scan_columns) {
                    side.want(column_at(position).1, true);
                    side.key_inputs.push((position, column_at(position).1));
                }
                side.add_key(key, which, value);
            }
        }
        let is_returned = |side: Side| spec.kind.returns_pairs() || spec.kind.keeps(side) != Keep::None;
        let returned = returned.iter().copied().filter(|&position| is_returned(column_at(position).0));
        for (side, column) in scan_columns(exprs.residual).into_iter().chain(returned).map(column_at) {
            self.sides[side as usize].add_payload(column);
        }
    }

    /// Where a returned column comes from. That can differ from what the residual reads at the same position.
    pub fn returned_origin(&self, kind: Kind, position: usize, is_mark: bool) -> Origin {
        match self.origins[position] {
            Origin::Column(side, _) if kind.marked_side() == Some(side.other()) => {
                if is_mark {
                    Origin::Mark
                } else {
                    Origin::Null
                }
            }
            origin => origin,
        }
    }

    /// The columns of each side for the first strict key that is a child's integer on both.
    pub fn integer_key(&self) -> Option<[usize; 2]> {
        let is_plain = |key: &KeyColumns| {
            key.is_strict && key.expr.is_none() && matches!(key.equality.encoding(), KeyEncoding::Integer(_))
        };
        let mut pairs = self.sides[0].keys.iter().zip(&self.sides[1].keys);
        pairs.find(|(build, probe)| is_plain(build) && is_plain(probe)).map(|(build, probe)| [build.value, probe.value])
    }

    pub fn engine_spec(&self, spec: &Spec, has_residual: bool) -> engine::Spec {
        engine::Spec {
            kind: spec.kind,
            keys: spec
                .keys
                .iter()
                .map(|key| Key { field: key.equality.encoding().field(), nulls: key.nulls })
                .collect(),
            check: match (has_residual, spec.has_hashed_key()) {
                (true, _) => MatchCheck::Residual,
                (false, true) => MatchCheck::Keys,
                (false, false) => MatchCheck::Nothing,
            },
            sides: self.sides.each_ref().map(|side| side.spec.clone()),
            split: spec.input_children().map(|child| spec.partial[child]).collect(),
        }
    }
}

/// The column that a key is, looking through casts that change nothing in its word.
fn plain_column(expr: Pg<Node>, encoding: KeyEncoding) -> Option<usize> {
    let expr = expr.without_relabel();
    match expr.cast::<FuncExpr>() {
        Some(cast) if matches!(encoding, KeyEncoding::Integer(_)) && WIDENINGS.contains(&cast.funcid().to_u32()) => {
            plain_column(cast.args().iter().next()?, encoding)
        }
        _ => scan_column(expr.cast()?),
    }
}
