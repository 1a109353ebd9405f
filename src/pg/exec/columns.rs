//! Which columns a node reads, computes and carries, worked out from its plan.
//!
//! A side's batch starts with its child's columns. Computed values and the
//! normalised forms of keys come after them.

use pgrx::pg_sys::{self, CustomScan, FuncExpr, List, Node, Plan, TargetEntry, Var};
use winnow_engine::{Field, Key, Kind, Recheck, Side, SideSpec, Spec};

use super::arithmetic::WIDENINGS;
use super::datum::{Type, Wanted};
use crate::pg::equality::Method;
use crate::pg::node::{Pg, items, list_of, strip_relabel, type_of};
use crate::pg::spec::{Exprs, NodeSpec};
use crate::pg::walk::each_node;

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

pub struct KeyColumns {
    /// The expression to evaluate, unless the value is a column of the child.
    pub expr: Option<Pg<Node>>,
    pub value: usize,
    pub kind: Type,
    /// The column that the engine gets. It is `value` where that needs no change.
    pub key: usize,
    /// The column for a numeric's scale, if that is wanted.
    pub scale: Option<usize>,
}

#[derive(Default)]
pub struct SideColumns {
    pub wanted: Vec<Wanted>,
    pub keys: Vec<KeyColumns>,
    /// The scan tuple's columns that key expressions read, each with its column in the batch.
    pub key_inputs: Vec<(usize, usize)>,
    types: Vec<Type>,
    spec: SideSpec,
}

impl SideColumns {
    /// Columns past `width` are ignored.
    fn new(child: Pg<Plan>, width: usize) -> Self {
        let types: Vec<Type> = items::<TargetEntry>(child.targetlist)
            .take(width)
            .map(|entry| Type::of(type_of(Pg::of(entry.expr).view())))
            .collect();
        let spec = SideSpec { fields: types.iter().map(|kind| kind.field()).collect(), ..SideSpec::default() };
        Self { types, spec, ..Self::default() }
    }

    fn want(&mut self, column: usize, is_key: bool) {
        match self.wanted.iter_mut().find(|wanted| wanted.source == column) {
            Some(wanted) => wanted.is_key |= is_key,
            None => self.wanted.push(Wanted { source: column, target: column, kind: self.types[column], is_key }),
        }
    }

    fn carry(&mut self, column: usize) {
        if column < self.types.len() {
            self.want(column, false);
        }
        if !self.spec.carried.contains(&column) {
            self.spec.carried.push(column);
        }
    }

    fn add_column(&mut self, field: Field) -> usize {
        self.spec.fields.push(field);
        self.spec.fields.len() - 1
    }

    fn add_key(&mut self, method: Method, value: Result<usize, Pg<Node>>) {
        let (expr, value, kind) = match value {
            Ok(column) => {
                self.want(column, true);
                (None, column, self.types[column])
            }
            Err(expr) => {
                let kind = Type::of(type_of(expr));
                (Some(expr), self.add_column(kind.field()), kind)
            }
        };
        let is_ready = matches!(method, Method::Integer(_) | Method::Uuid | Method::Raw);
        let key = if is_ready { value } else { self.add_column(method.field()) };
        if method == Method::Hashed {
            self.carry(value);
        }
        self.spec.keys.push(key);
        self.keys.push(KeyColumns { expr, value, kind, key, scale: None });
    }
}

pub struct Columns {
    pub sides: [SideColumns; 2],
    /// For each column of the scan tuple.
    pub origins: Vec<Origin>,
    /// The scan tuple's columns that the target list, an aggregate or the filter reads.
    pub returned: Vec<usize>,
}

impl Columns {
    pub fn new(scan: Pg<CustomScan>, spec: &NodeSpec) -> Self {
        let children: Vec<Pg<Plan>> = items(scan.custom_plans).collect();
        let mut inputs = spec.input_children();
        // The sides of a set operation must have the same columns, but on older servers some inputs have a flag too.
        let width = if spec.kind.is_set_operation() { spec.keys.len() } else { usize::MAX };
        let sides = [(); 2].map(|()| SideColumns::new(children[inputs.next().expect("two inputs")], width));
        let aggregates = list_of(super::aggregate::calls_of(scan).map(Pg::raw));
        let mut returned = scan_columns(if aggregates.is_null() { scan.scan.plan.targetlist } else { aggregates });
        returned.extend(scan_columns(scan.scan.plan.qual));
        returned.sort_unstable();
        returned.dedup();
        let mut this = Self { sides, origins: Vec::new(), returned };
        if spec.kind.is_set_operation() {
            this.lay_out_set_operation(spec, items::<Node>(scan.custom_scan_tlist).len());
        } else {
            this.lay_out_join(spec, Exprs::from_list(scan.custom_exprs));
        }
        this
    }

    fn lay_out_set_operation(&mut self, spec: &NodeSpec, width: usize) {
        self.origins = vec![Origin::Null; width];
        for (column, key) in spec.keys.iter().enumerate() {
            let method = key.equality.method;
            self.sides.iter_mut().for_each(|side| side.add_key(method, Ok(column)));
            let [build, probe] = &mut self.sides;
            if self.returned.contains(&column) && matches!(method, Method::String | Method::Numeric) {
                let scale = (method == Method::Numeric)
                    .then(|| [&mut *build, probe].map(|side| side.add_column(Field::Word(2)))[0]);
                let key = build.keys[column].key;
                (self.origins[column], build.keys[column].scale) = (Origin::Key(key, scale), scale);
                scale.into_iter().chain([key]).for_each(|column| build.carry(column));
            } else if self.returned.contains(&column) {
                self.origins[column] = Origin::Column(Side::Build, column);
                build.carry(column);
            }
        }
    }

    /// The scan tuple is the first child's columns, then the second's.
    fn lay_out_join(&mut self, spec: &NodeSpec, exprs: Exprs) {
        let order = if spec.build_child == 0 { [Side::Build, Side::Probe] } else { [Side::Probe, Side::Build] };
        for side in order {
            self.origins.extend((0..self.sides[side as usize].types.len()).map(|column| Origin::Column(side, column)));
        }
        let column_at = |position: usize| match self.origins[position] {
            Origin::Column(side, column) => (side, column),
            _ => unreachable!("a join's columns are its children's"),
        };
        for (side, exprs) in self.sides.iter_mut().zip(exprs.keys) {
            for (key, expr) in spec.keys.iter().zip(items::<Node>(exprs)) {
                let method = key.equality.method;
                let value = plain_column(expr, method).map(|position| column_at(position).1).ok_or(expr);
                for position in value.err().map_or(Vec::new(), |expr| scan_columns(expr.raw().cast())) {
                    side.want(column_at(position).1, true);
                    side.key_inputs.push((position, column_at(position).1));
                }
                side.add_key(method, value);
            }
        }
        let is_returned = |side: Side| spec.kind.returns_pairs() || spec.kind.keeps(side) != winnow_engine::Keep::None;
        let returned = self.returned.iter().copied().filter(|&position| is_returned(column_at(position).0));
        for (side, column) in scan_columns(exprs.residual).into_iter().chain(returned).map(column_at) {
            self.sides[side as usize].carry(column);
        }
    }

    /// Where a returned column comes from. That can differ from what a recheck reads at the same position.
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

    pub fn engine_spec(&self, spec: &NodeSpec, has_residual: bool) -> Spec {
        let has_hashed_key = spec.keys.iter().any(|key| key.equality.method == Method::Hashed);
        Spec {
            kind: spec.kind,
            keys: spec.keys.iter().map(|key| Key { field: key.equality.method.field(), nulls: key.nulls }).collect(),
            recheck: match (has_residual, has_hashed_key) {
                (true, _) => Recheck::Condition,
                (false, true) => Recheck::Keys,
                (false, false) => Recheck::Nothing,
            },
            sides: self.sides.each_ref().map(|side| side.spec.clone()),
            split: spec.input_children().map(|child| spec.partial[child]).collect(),
        }
    }
}

/// The columns of the scan tuple that expressions read.
pub fn scan_columns(exprs: *mut List) -> Vec<usize> {
    let mut positions = Vec::new();
    each_node(exprs, |node| positions.extend(node.cast().and_then(scan_column)));
    positions
}

pub fn scan_column(var: Pg<Var>) -> Option<usize> {
    (var.varno == pg_sys::INDEX_VAR).then(|| var.varattno as usize - 1)
}

/// The column that a key is, looking through casts that change nothing in its word.
fn plain_column(expr: Pg<Node>, method: Method) -> Option<usize> {
    let expr = strip_relabel(expr);
    match expr.cast::<FuncExpr>() {
        Some(cast) if matches!(method, Method::Integer(_)) && WIDENINGS.contains(&cast.funcid.to_u32()) => {
            plain_column(items(cast.args).next()?, method)
        }
        _ => scan_column(expr.cast()?),
    }
}
