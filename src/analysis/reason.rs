//! Why something is left to stock, in the words of `winnow.explain`.

use std::ffi::CStr;

use crate::pg::settings::Switch;

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    /// The total costs of the two plans, of which stock's is the lower.
    Cost {
        stock: f64,
        ours: f64,
    },
    WholePlan,
    Excluded,
    /// The name of a setting that is off.
    Switch(&'static CStr),
    Unhashable,
    NoEquality,
    SideEffects,
    TooManyColumns,
    TooDeep,
    TooMany,
    Indexed,
    FirstRows,
    HashedOnce,
    RecordField,
    MergeIntoView,
    StockJoin,
    Lateral,
    Foreign,
    ForeignWrite,
    Gated,
    CouldFail,
    MayVary,
    EvaluatedOnce,
    Complex,
    Position,
    Rechecked,
    OtherPlanner,
    Small,
    Correlated,
    FirstGroups,
    GroupedElsewhere,
    GroupingSets,
    OtherAggregate,
    TooManyAggregates,
    NoGroupKey,
    SortedInput,
    Windowed,
    Appended,
    UnindexedArm,
    TooManyArms,
    LargeSubquery,
    NeedsItsIndex,
    OldSnapshot,
    ReadTwice,
    /// No operator is for this.
    NotServed,
}

impl Reason {
    /// For a part of a plan that had both forms, and kept stock's.
    pub fn by_cost(stock: f64, ours: f64) -> Self {
        if stock <= ours { Reason::Cost { stock, ours } } else { Reason::WholePlan }
    }

    /// The reason, and a hint. `hints.rs` of the server's tests follows each one that says what to do.
    pub fn describe(self) -> (String, String) {
        let (reason, hint) = match self {
            Reason::Cost { stock, ours } => {
                let reason = format!("cost: {stock:.2} for stock, {ours:.2} for pg_winnow");
                return (
                    reason,
                    "If the row estimates are wrong, run ANALYZE. To compare times, SET winnow.mode = force.".into(),
                );
            }
            Reason::WholePlan => (
                "the whole plan is no cheaper with pg_winnow's node",
                "Stock's costs about as much, starts sooner, keeps an order or needs no Gather. To compare times, SET winnow.mode = force.",
            ),
            Reason::Excluded => {
                ("switch: winnow.stock_query_ids lists the statement", "Take its query id out of that setting.")
            }
            Reason::Switch(name) => {
                let name = name.to_string_lossy();
                let value = if name == "winnow.mode" { "auto" } else { "on" };
                return (format!("switch: {name} is off"), format!("SET {name} = {value};"));
            }
            Reason::Unhashable => (
                "unhashable type or operator",
                "Compare with a strict equality that has a hash operator class, casting the values if need be.",
            ),
            Reason::NoEquality => ("no equality between the two sides", "A hash join needs one."),
            Reason::SideEffects => (
                "volatile function or row lock",
                "Declare the function STABLE if it is, or move it to an outer query, above OFFSET 0.",
            ),
            Reason::TooManyColumns => ("limit: more than 64 columns", "Compare some of the columns as one ROW value."),
            Reason::TooDeep => ("limit: nested too deeply", "Store the inner part's rows in a table first."),
            Reason::TooMany => {
                ("limit: more than 8 subqueries to join", "Each is served in place if stock would loop over it.")
            }
            Reason::Indexed => {
                ("an index answers the statement's subquery", "That reads only the rows that are asked for.")
            }
            Reason::FirstRows => (
                "only the first rows may be wanted",
                "A join pays off if all are read, which under a LIMIT, a cursor or a function they may not be.",
            ),
            Reason::HashedOnce => {
                ("stock hashes it once", "A join here could be run again for each recheck or outer row.")
            }
            Reason::RecordField => ("limit: a field of an anonymous record", "Cast the record to a named type."),
            Reason::MergeIntoView => ("limit: MERGE into a view with triggers", "Merge into the view's table."),
            Reason::StockJoin => (
                "stock's join is small, runs for each row of another, or must keep its order",
                "To compare times, SET winnow.mode = force.",
            ),
            Reason::Lateral => ("LATERAL reference", "Write the reference as a join condition."),
            Reason::Foreign => ("a foreign server could run the join", "Pushing it down saves fetching the rows."),
            Reason::ForeignWrite => (
                "another extension takes part in the write",
                "It may read the plan, and knows only stock's joins. Store the rows' keys in a table first.",
            ),
            Reason::Gated => (
                "a condition with no columns, on PostgreSQL 15 or 16",
                "Move the condition to an outer query, above OFFSET 0.",
            ),
            Reason::CouldFail => (
                "a join could raise an error that stock would not",
                "An expression in the statement can fail on some rows. Store its results in a table first.",
            ),
            Reason::MayVary => (
                "the subquery could give different rows when run twice",
                "If it is an IN whose NULL need not be told from false, write IS TRUE after it.",
            ),
            Reason::EvaluatedOnce => ("stock evaluates it only once", "It uses no column of the outer query."),
            Reason::Complex => (
                "the subquery cannot become a join",
                "A correlated subquery may have only FROM and WHERE. The left side of IN may have no subquery or window function. A FULL JOIN must have an equality.",
            ),
            Reason::Rechecked => (
                "a join would change how a concurrently updated row is rechecked",
                "Move the test out of the LATERAL or correlated subquery.",
            ),
            Reason::Position => (
                "the subquery is in a place that is not rewritten",
                "Tests are served in WHERE, ON, HAVING and select lists, outside row security policies and MERGE.",
            ),
            Reason::OtherPlanner => (
                "another extension made the plan",
                "It runs the statement in its own way. EXPLAIN shows the nodes of Citus's tasks.",
            ),
            Reason::Small => ("stock's plan is cheap", "If the row estimates are wrong, run ANALYZE."),
            Reason::Correlated => {
                ("it runs for each row of another query", "Stock's node starts sooner. A lookup may serve its input.")
            }
            Reason::FirstGroups => (
                "only the first groups may be wanted",
                "Stock reads sorted rows only as far as a LIMIT, a cursor or a function asks.",
            ),
            Reason::GroupedElsewhere => (
                "an index, a foreign server, another extension or each partition answers it",
                "That reads, fetches or decodes fewer rows than a hash table would.",
            ),
            Reason::GroupingSets => (
                "grouping sets with a constant or repeated key, or GROUPING without sets",
                "Group by all the columns in a subquery, and apply ROLLUP or CUBE to its result.",
            ),
            Reason::OtherAggregate => (
                "an aggregate that does not run on batches, such as an ordered-set one",
                "Those that do are count, sum, avg, min, max, bool_and, bool_or, and stddev and variance of integers, with no ORDER BY.",
            ),
            Reason::TooManyAggregates => {
                ("limit: more than 256 aggregates, or 4 DISTINCT arguments", "Compute them in several queries.")
            }
            Reason::NoGroupKey => (
                "a key's type or collation has no fast key",
                "Group by its cast to text, under a deterministic collation.",
            ),
            Reason::SortedInput => (
                "DISTINCT ON may rely on the order of its input",
                "Write that order in its own ORDER BY, not in a subquery.",
            ),
            Reason::Windowed => ("limit: DISTINCT beside a window function", "Put the window function in a subquery."),
            Reason::Appended => ("UNION ALL removes no rows", "Stock's Append needs no hash table."),
            Reason::UnindexedArm => (
                "an arm of the OR has no index",
                "Each arm must test the first column of a B-tree index, by a value or an uncorrelated subquery.",
            ),
            Reason::TooManyArms => ("limit: more than 16 arms in an OR", "Write values of one column as an IN list."),
            Reason::LargeSubquery => {
                ("the subquery is expected to be large", "If the row estimates are wrong, run ANALYZE.")
            }
            Reason::NeedsItsIndex => (
                "the plan relies on the index that stock scans",
                "That is a partial one, is ordered by an expression, or feeds a merge join.",
            ),
            Reason::OldSnapshot => (
                "a key can repeat under REPEATABLE READ",
                "The snapshot may hold a deleted row beside the transaction's own new one.",
            ),
            Reason::ReadTwice => (
                "the inputs cannot be read once for each arm of the OR",
                "That takes plain tables, and no write or row lock. A lookup serves the loop instead.",
            ),
            Reason::NotServed => (
                "pg_winnow has no node for this",
                "It serves IN, EXISTS, their negations, joins, set operations and grouping.",
            ),
        };
        (reason.into(), hint.into())
    }
}

pub fn require(holds: bool, otherwise: Reason) -> Result<(), Reason> {
    if holds { Ok(()) } else { Err(otherwise) }
}

pub fn require_on(switch: &Switch) -> Result<(), Reason> {
    require(switch.get(), Reason::Switch(switch.name()))
}
