//! Where the sublinks of an expression stand, and what that says about how their values are used.

use pgrx::pg_sys::{self, BoolExpr, BoolExprType, BoolTestType, BooleanTest, CaseExpr, Const, Node, NodeTag, OpExpr};

use crate::pg::error::check_interrupts;
use crate::pg::{List, Pg, Slot};

/// Which of true, false and NULL the surrounding expression tells apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Matters {
    /// Only true from the others.
    Truth,
    /// Only false from the others.
    Falsehood,
    Value,
}

impl Matters {
    pub fn negated(self) -> Self {
        match self {
            Matters::Truth => Matters::Falsehood,
            Matters::Falsehood => Matters::Truth,
            Matters::Value => Matters::Value,
        }
    }

    fn of(value: bool) -> Self {
        if value { Matters::Truth } else { Matters::Falsehood }
    }
}

#[derive(Clone, Copy)]
pub struct Position<'a> {
    pub slot: Slot<'a>,
    pub matters: Matters,
    /// The whole expression is true only if this has that value.
    pub required: Option<bool>,
    /// Above it are only ANDs, and perhaps one NOT next to it.
    pub is_plain_conjunct: bool,
    pub is_in_aggregate: bool,
    /// A CASE, a COALESCE, an OR or a FILTER above may do without it.
    pub is_conditional: bool,
}

/// The sublinks of this query level. A list is searched item by item.
pub fn find(slot: Slot, matters: Matters) -> Vec<Position> {
    let required = (matters == Matters::Truth).then_some(true);
    let mut found = Vec::new();
    let mut pending = vec![Position {
        slot,
        matters,
        required,
        is_plain_conjunct: true,
        is_in_aggregate: false,
        is_conditional: false,
    }];
    while let Some(position) = pending.pop() {
        check_interrupts();
        match position.slot.get() {
            Some(node) if node.tag() == NodeTag::T_SubLink => found.push(position),
            Some(node) => pending.extend(position.children(node).into_iter().rev()),
            None => {}
        }
    }
    found
}

impl<'a> Position<'a> {
    fn child(self, slot: Slot<'a>, matters: Matters) -> Self {
        Self { slot, matters, required: None, is_plain_conjunct: false, ..self }
    }

    fn conditional(self) -> Self {
        Self { is_conditional: true, ..self }
    }

    /// A child that has `value` just when this expression has `own`.
    fn equivalent(self, slot: Slot<'a>, own: bool, value: bool, matters: Matters) -> Self {
        Self { required: (self.required == Some(own)).then_some(value), ..self.child(slot, matters) }
    }

    /// Kinds of node that are not listed keep their sublinks.
    fn children(self, node: Pg<'a, Node>) -> Vec<Self> {
        use NodeTag::*;
        let value = |slot| self.child(slot, Matters::Value);
        match node.tag() {
            T_List => List::of(node).slots().map(value).collect(),
            T_TargetEntry => vec![value(slot!(node.to::<pg_sys::TargetEntry>(), expr))],
            T_BoolExpr => self.of_connective(node.to()),
            T_BooleanTest => vec![self.of_test(node.to())],
            T_CaseExpr => self.conditional().of_case(node.to()),
            T_OpExpr => {
                self.of_comparison(node.to()).unwrap_or_else(|| vec![value(slot!(node.to::<pg_sys::OpExpr>(), args))])
            }
            // SAFETY: these two are an `OpExpr` under another tag.
            T_DistinctExpr | T_NullIfExpr => vec![value(slot!(unsafe { node.view::<OpExpr>() }, args))],
            T_FuncExpr => vec![value(slot!(node.to::<pg_sys::FuncExpr>(), args))],
            T_NullTest => vec![value(slot!(node.to::<pg_sys::NullTest>(), arg))],
            T_RelabelType => vec![value(slot!(node.to::<pg_sys::RelabelType>(), arg))],
            T_CoerceViaIO => vec![value(slot!(node.to::<pg_sys::CoerceViaIO>(), arg))],
            T_RowExpr => vec![value(slot!(node.to::<pg_sys::RowExpr>(), args))],
            T_ArrayExpr => vec![value(slot!(node.to::<pg_sys::ArrayExpr>(), elements))],
            T_CoalesceExpr => {
                let values = node.to::<pg_sys::CoalesceExpr>().args().slots().map(value).enumerate();
                values.map(|(index, child)| if index == 0 { child } else { child.conditional() }).collect()
            }
            T_WindowFunc => vec![
                value(slot!(node.to::<pg_sys::WindowFunc>(), args)),
                self.child(slot!(node.to::<pg_sys::WindowFunc>(), aggfilter), Matters::Truth),
            ],
            T_Aggref => {
                let inside = Self { is_in_aggregate: true, ..self };
                let (arguments, filter) =
                    (slot!(node.to::<pg_sys::Aggref>(), args), slot!(node.to::<pg_sys::Aggref>(), aggfilter));
                let filtered = if filter.get().is_some() { inside.conditional() } else { inside };
                vec![filtered.child(arguments, Matters::Value), inside.child(filter, Matters::Truth)]
            }
            _ => Vec::new(),
        }
    }

    fn of_connective(self, connective: Pg<'a, BoolExpr>) -> Vec<Self> {
        let arguments = connective.args().slots();
        let child = |slot: Slot<'a>| match connective.boolop() {
            BoolExprType::NOT_EXPR => Self {
                required: self.required.map(|value| !value),
                is_plain_conjunct: self.is_plain_conjunct && slot.get().is_some_and(Pg::is::<pg_sys::SubLink>),
                ..self.child(slot, self.matters.negated())
            },
            operation => {
                let is_and = operation == BoolExprType::AND_EXPR;
                Self {
                    required: self.required.filter(|&value| value == is_and),
                    is_plain_conjunct: self.is_plain_conjunct && is_and,
                    is_conditional: self.is_conditional || !is_and,
                    ..self.child(slot, self.matters)
                }
            }
        };
        arguments.map(child).collect()
    }

    fn of_test(self, test: Pg<'a, BooleanTest>) -> Self {
        let slot = slot!(test, arg);
        let (own, value) = match test.booltesttype() {
            BoolTestType::IS_TRUE => (true, true),
            BoolTestType::IS_NOT_TRUE => (false, true),
            BoolTestType::IS_FALSE => (true, false),
            BoolTestType::IS_NOT_FALSE => (false, false),
            _ => return self.child(slot, Matters::Value),
        };
        self.equivalent(slot, own, value, Matters::of(value))
    }

    /// `x = true` and the like, which some tools write.
    fn of_comparison(self, comparison: Pg<'a, OpExpr>) -> Option<Vec<Self>> {
        let is_equal = match comparison.opno().to_u32() {
            pg_sys::BooleanEqualOperator => true,
            pg_sys::BooleanNotEqualOperator => false,
            _ => return None,
        };
        let arguments: Vec<Slot> = comparison.args().slots().collect();
        let constant = |slot: &Slot<'a>| slot.get()?.cast::<Const>().filter(|constant| !constant.constisnull());
        let (constant_at, constant) =
            arguments.iter().enumerate().find_map(|(at, slot)| Some((at, constant(slot)?)))?;
        let keeps_value = (constant.constvalue().value() != 0) == is_equal;
        let child =
            self.child(arguments[1 - constant_at], if keeps_value { self.matters } else { self.matters.negated() });
        Some(vec![Self { required: self.required.map(|value| value == keeps_value), ..child }])
    }

    fn of_case(self, case: Pg<'a, CaseExpr>) -> Vec<Self> {
        let mut children = vec![self.child(slot!(case, arg), Matters::Value)];
        for when in case.args().iter() {
            children.push(self.child(slot!(when, expr), Matters::Truth));
            children.push(self.child(slot!(when, result), self.matters));
        }
        children.push(self.child(slot!(case, defresult), self.matters));
        children
    }
}
