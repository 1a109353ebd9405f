//! What EXPLAIN ANALYZE shows of a build-and-probe node.

use winnow_engine::hash::KeyShape;
use winnow_engine::join::NullRule;
use winnow_engine::runtime::{Counter, Stats};

use super::Spec;
use crate::node::explain::Printer;

fn name_of_shape(spec: &Spec, shape: KeyShape, stats: &Stats) -> &'static str {
    match shape {
        _ if spec.keys.is_empty() => "none",
        _ if spec.has_hashed_key() => "generic",
        _ if stats[Counter::BitmapRows] > stats[Counter::BuildRows] / 2 => "bitmap",
        _ if stats[Counter::PerfectHashRows] > stats[Counter::BuildRows] / 2 => "array",
        _ => shape.name(),
    }
}

pub fn show_run(printer: &Printer, spec: &Spec, shape: KeyShape, stats: &Stats) {
    let kilobytes = |label, counter| printer.number(label, Some(c"kB"), stats[counter].div_ceil(1024));
    printer.text(c"Key Shape", name_of_shape(spec, shape, stats));
    printer.number(c"Build Rows", None, stats[Counter::BuildRows]);
    printer.number(c"Probe Rows", None, stats[Counter::ProbeRows]);
    // Readers of the structured formats may expect this field.
    printer.count(c"Head Start Rows", 0);
    printer.count(c"Rows With NULL Keys", stats[Counter::NullKeyRows]);
    printer.count(c"Rows Rejected In Scan", stats[Counter::RuntimeFilterRows]);
    kilobytes(c"Peak Memory", Counter::PeakBytes);
    printer.number(c"Partitions Spilled", None, stats[Counter::SpilledPartitions]);
    kilobytes(c"Disk Used", Counter::BytesWritten);
    printer.count(c"Repartitions", stats[Counter::Repartitions]);
    printer.count(c"Side Swaps", stats[Counter::SideSwaps]);
    printer.count(c"Extra Passes", stats[Counter::ExtraPasses]);
    if printer.shows(stats[Counter::FilterTested] > 0) {
        printer.number(c"Bloom Rows Tested", None, stats[Counter::FilterTested]);
        printer.number(c"Bloom Rows Rejected", None, stats[Counter::FilterRejected]);
        printer.flag(c"Bloom Dropped", stats[Counter::FilterDrops] > 0);
    }
    if spec.keys.iter().any(|key| key.nulls == NullRule::MatchesAnything) {
        printer.flag(c"Stopped By NULL", stats[Counter::NullStops] > 0);
    }
    if printer.shows(stats[Counter::EarlyStops] > 0) {
        printer.flag(c"Stopped Early", stats[Counter::EarlyStops] > 0);
    }
}
