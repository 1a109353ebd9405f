//! Equalities that are joined by OR, in a condition that a loop tests again and again.
//!
//! ```sql
//! b.tenant = a.tenant AND (b.sender = a.id OR b.receiver = a.id)
//! (b.tenant, b.sender) = (a.tenant, a.id) OR (b.tenant, b.receiver) = (a.tenant, a.id)
//! ```
//!
//! A row that passes has the wanted keys of some arm, so the lookup finds it in that arm's table.

use pgrx::pg_sys::Node;

use crate::analysis::plans::Conduct;
use crate::expr::spellings::{arms, conjuncts};
use crate::in_place::Key;
use crate::in_place::edit::KeyExprs;
use crate::pg::Pg;

/// The keys of each arm of the first OR in which all have one, with the `common` keys. Failing that, only those.
/// `key_of` must give no key that could fail, since an arm is evaluated only for some rows. If a common one could, the arms stay out.
pub fn with_arms<'a>(
    common: Vec<KeyExprs<'a>>,
    mut quals: impl Iterator<Item = Pg<'a, Node>>,
    conduct: impl Fn(Pg<'a, Node>) -> Conduct,
    key_of: impl Fn(Pg<'a, Node>) -> Option<KeyExprs<'a>>,
) -> Vec<KeyExprs<'a>> {
    if common.iter().any(|key| [key.stored, key.wanted].map(&conduct) != [Conduct::Infallible; 2]) {
        return common;
    }
    let keys_of = |(arm, condition): (u8, Pg<'a, Node>)| {
        let own = Vec::from_iter(conjuncts(Some(condition)).into_iter().filter_map(&key_of));
        let all = common.iter().chain(&own).map(|keys| KeyExprs { key: Key { arm, ..keys.key }, ..*keys });
        (!own.is_empty()).then(|| Vec::from_iter(all))
    };
    let by_arm = quals.find_map(|qual| (0..).zip(arms(qual)?).map(keys_of).collect::<Option<Vec<_>>>());
    by_arm.map_or(common, |keys| keys.concat())
}
