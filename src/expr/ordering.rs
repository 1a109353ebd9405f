//! Inequalities, by a type's default B-tree order.

use pgrx::pg_sys::{self, InvalidOid, Oid};

use crate::pg::{compat, sys};

/// For an operator such as `>`, whose right argument has this type and collation: the function that says whether one value of the
/// type lies further than another to the side where the operator is false, or else to the side where it is true.
pub fn further_than(operator: Oid, (kind, collation): (Oid, Oid), towards_false: bool) -> Option<Oid> {
    // `timestamptz > timestamp` depends on the time zone, and disagrees with the order of timestamps where clocks jump.
    let is_immutable = sys::func_volatile(sys::get_opcode(operator)) as u8 == pg_sys::PROVOLATILE_IMMUTABLE;
    if !is_immutable || (collation == InvalidOid && sys::type_is_collatable(kind)) {
        return None;
    }
    let wanted = pg_sys::TYPECACHE_BTREE_OPFAMILY | pg_sys::TYPECACHE_LT_OPR | pg_sys::TYPECACHE_GT_OPR;
    // SAFETY: an entry of the type cache is never freed.
    let order = unsafe { *sys::lookup_type_cache(kind, wanted as i32) };
    let is_false_for_greater = match sys::get_op_opfamily_strategy(operator, order.btree_opf) as u32 {
        pg_sys::BTGreaterStrategyNumber | pg_sys::BTGreaterEqualStrategyNumber => true,
        pg_sys::BTLessStrategyNumber | pg_sys::BTLessEqualStrategyNumber => false,
        _ => return None,
    };
    let further = if is_false_for_greater == towards_false { order.gt_opr } else { order.lt_opr };
    // Comparing two of the subquery's values must not fail where stock never compares them.
    let function = Some(further).filter(|&operator| operator != InvalidOid).map(sys::get_opcode)?;
    let is_total = sys::get_func_leakproof(function) || kind == pg_sys::NUMERICOID || kind == pg_sys::INTERVALOID;
    (is_total && compat::may_execute(sys::GetUserId(), function)).then_some(function)
}
