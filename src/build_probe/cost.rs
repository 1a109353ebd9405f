//! What a build-and-probe node costs, in the planner's units. The method is in docs/planner.md.

use pgrx::pg_sys::{self, AppendPath, NodeTag, Path, SubqueryScanPath};
use winnow_engine::join::Side;

use super::Spec;
use crate::analysis::hazards::ReadAhead;
use crate::analysis::renaming::renamed_path;
use crate::node::path::{Children, Cost, parallel_divisor};
use crate::pg::{Pg, globals, settings, sys};

// These are multiples of `cpu_operator_cost`.
const STARTUP: f64 = 4000.0;
const PARALLEL_STARTUP: f64 = 40_000.0;
const BUILD_ROW: f64 = 0.8;
const PROBE_ROW: f64 = 0.3;
const BITMAP_ROW: f64 = 0.15;
/// Added to both once the table is larger than `CACHED_BYTES`.
const CACHE_MISS: f64 = 0.4;
const STORED_WORD: f64 = 0.08;
const PAIR: f64 = 1.0;
const UNBATCHED_ROW: f64 = 8.0;

const CACHED_BYTES: f64 = (1 << 20) as f64;
const DIRECTORY_BYTES_PER_ROW: f64 = 13.0;
/// The share of the budget that holds rows and their directory once buffers are taken out.
const USABLE_SHARE: f64 = 0.85;
/// The share of a Seq Scan's `cpu_tuple_cost` that the page reader saves.
const PAGE_READER_SAVING: f64 = 0.7;
/// The same, for a table whose index could answer a join. Stock overprices cached lookups as much as it would our
/// scan: with the whole saving, we displaced index loops that were 1.4 times faster.
const SAVING_BESIDE_INDEX: f64 = 0.1;
/// Returning a row, as a share of `cpu_tuple_cost`.
const OUTPUT_ROW: f64 = 0.25;

/// What is known of a node's work beyond the sizes of its inputs.
#[derive(Default)]
pub struct Work {
    pub distinct_build_keys: f64,
    /// The range of the build keys, if they could go in a bitmap.
    pub key_span: Option<f64>,
    /// The cost for a row of the build and of the probe side.
    pub key_exprs: [f64; 2],
    pub confirmed_pairs: f64,
    /// The cost for a pair, for an output row, and once.
    pub residual: f64,
    pub filter: f64,
    pub startup: f64,
    /// The output rows that stock's joins are charged for, where that is not all of them.
    pub charged_rows: Option<f64>,
}

struct Prices {
    operator: f64,
    tuple: f64,
    page: f64,
}

fn prices() -> Prices {
    Prices { operator: globals::cpu_operator_cost(), tuple: globals::cpu_tuple_cost(), page: globals::seq_page_cost() }
}

/// The cost of reading a child to its end.
fn reading(path: Pg<Path>) -> f64 {
    (path.total_cost() - saving(path)).max(path.startup_cost())
}

fn saving(path: Pg<Path>) -> f64 {
    if let Some(append) = path.cast::<AppendPath>() {
        let total: f64 = append.subpaths().iter().map(|child| child.total_cost()).sum();
        let saved: f64 = append.subpaths().iter().map(saving).sum();
        return if total > 0.0 { path.total_cost() * saved / total } else { 0.0 };
    }
    if let Some(below) = renamed_path(path) {
        let own = path.total_cost() - below.total_cost() - path.rows() * path.pathtarget().cost().per_tuple;
        return saving(below) + if path.is::<SubqueryScanPath>() { own.max(0.0) } else { 0.0 };
    }
    if path.pathtype() != NodeTag::T_SeqScan || !settings::ENABLE_PAGE_READER.get() {
        return 0.0;
    }
    let table = path.parent();
    let has_lookup = table.pathlist().iter().any(|path| path.param_info().is_some());
    let share = if has_lookup { SAVING_BESIDE_INDEX } else { PAGE_READER_SAVING };
    table.tuples() / parallel_divisor(path.parallel_workers()) * prices().tuple * share
}

/// No node of ours over these inputs can cost less.
pub fn floor(inputs: [Pg<Path>; 2], workers: i32) -> f64 {
    STARTUP * prices().operator + inputs.map(reading).iter().sum::<f64>() / parallel_divisor(workers)
}

/// Whether to read these rows, and find each a match of its own by a loop, could cost less than to start workers.
/// If `limit` is positive, only that many need a match.
pub fn shortest_loop_beats_workers(rows: f64, limit: f64) -> bool {
    let (Prices { operator, tuple, .. }, wanted) = (prices(), if limit > 0.0 { rows.min(limit) } else { rows });
    rows * tuple + wanted * wanted / 2.0 * operator < globals::parallel_setup_cost()
}

/// `planned_rows` is the planner's estimate for all participants together.
pub fn of(spec: &Spec, work: &Work, inputs: &Children, planned_rows: f64) -> Cost {
    let Prices { operator, tuple, page } = prices();
    let (kind, divisor) = (spec.kind, inputs.divisor());
    let rows = sys::clamp_row_est(planned_rows / divisor);
    let bytes_of = |path: Pg<Path>, side: Side| {
        let has_link = side == Side::Build && !kind.settles_probe_row_once();
        (f64::from(path.pathtarget().width()) / 8.0).ceil().max(1.0) * 8.0 + if has_link { 8.0 } else { 0.0 }
    };
    let (build, build_is_partial) = (inputs.paths[spec.build_child], inputs.partial[spec.build_child]);
    let all_build_rows = build.rows() * if build_is_partial { divisor } else { 1.0 };
    let builders = if build_is_partial { divisor } else { 1.0 };
    let removes_repeats = kind.settles_probe_row_once() || kind.is_set_operation();
    let stored_rows =
        if removes_repeats { all_build_rows.min(2.0 * builders * work.distinct_build_keys) } else { all_build_rows };
    let own_budget = sys::get_hash_memory_limit() as f64 * USABLE_SHARE;
    let is_bitmap = work.key_span.is_some_and(|span| span / 8.0 <= (own_budget / 3.0).min(8.0 * all_build_rows));
    let table_bytes =
        if is_bitmap { 0.0 } else { stored_rows * (bytes_of(build, Side::Build) + DIRECTORY_BYTES_PER_ROW) };
    let spilled = match 1.0 - own_budget * builders / table_bytes.max(1.0) {
        share if share <= 0.0 => 0.0,
        _ if kind.returns_pairs() && inputs.workers > 0 => 1.0,
        share => share,
    };

    let keys: f64 = spec.keys.iter().map(|key| key.equality.encoding().cost()).sum();
    let miss = if table_bytes > CACHED_BYTES { CACHE_MISS } else { 0.0 };
    let disk = |bytes: f64| spilled * bytes * (2.0 * page / f64::from(pg_sys::BLCKSZ) + STORED_WORD * operator / 8.0);
    let (build_row, probe_row) = if is_bitmap {
        (BITMAP_ROW, BITMAP_ROW)
    } else {
        (BUILD_ROW + keys + miss + STORED_WORD * bytes_of(build, Side::Build) / 8.0, PROBE_ROW + keys + miss)
    };
    let unbatched = if spec.read_ahead == ReadAhead::Never { UNBATCHED_ROW } else { 0.0 };

    let mut startup = (STARTUP + if inputs.workers > 0 { PARALLEL_STARTUP } else { 0.0 }) * operator + work.startup;
    startup +=
        reading(build) + build.rows() * (build_row * operator + work.key_exprs[0] + disk(bytes_of(build, Side::Build)));
    let mut probing = work.confirmed_pairs / divisor * (PAIR * operator + work.residual);
    for probe in spec.input_children().skip(1).map(|child| inputs.paths[child]) {
        startup += probe.startup_cost();
        probing += reading(probe) - probe.startup_cost();
        probing += probe.rows()
            * ((probe_row + unbatched) * operator + work.key_exprs[1] + disk(bytes_of(probe, Side::Probe)));
    }
    let charged_rows = work.charged_rows.map_or(rows, |charged| rows.min(charged / divisor));
    let output = charged_rows * OUTPUT_ROW * tuple + rows * work.filter;
    let is_quiet = !kind.emits_while_probing() || (spilled > 0.0 && inputs.workers > 0);
    let before_first_row = if is_quiet { 1.0 } else { spilled };
    Cost { rows, startup: startup + before_first_row * probing, total: startup + probing + output }
}
