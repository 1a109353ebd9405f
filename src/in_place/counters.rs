//! What a lookup has done, for EXPLAIN ANALYZE and `winnow.stats`.

use pgrx::pg_sys::CustomScanState;
use winnow_engine::runtime::{Counter, Stats};

use crate::node::explain::Printer;
use crate::node::statistics::{self, Counts};
use crate::pg::Pg;

#[derive(Default)]
pub struct Counters {
    pub scans: u64,
    pub loops: u64,
    pub probes: u64,
    pub builds: u64,
    pub hits: u64,
    pub misses: u64,
    pub rows: u64,
    pub tables: Stats,
}

impl Counters {
    pub fn report(self, node: Pg<CustomScanState>) {
        let counts = Counts {
            executions: self.scans,
            parallel_executions: 0,
            rows: self.rows,
            spills: u64::from(self.tables[Counter::BytesWritten] > 0),
            bytes_spilled: self.tables[Counter::BytesWritten],
            early_null_stops: 0,
            bloom_rejections: self.tables[Counter::FilterRejected],
        };
        statistics::add(node, counts);
    }

    pub fn explain(&self, printer: &Printer) {
        printer.number(c"Loops Before Build", None, self.loops);
        printer.count(c"Index Probes", self.probes);
        printer.number(c"Builds", None, self.builds);
        printer.number(c"Build Rows", None, self.tables[Counter::BuildRows]);
        printer.number(c"Hits", None, self.hits);
        printer.number(c"Misses", None, self.misses);
        printer.number(c"Peak Memory", Some(c"kB"), self.tables[Counter::PeakBytes].div_ceil(1024));
        printer.number(c"Disk Used", Some(c"kB"), self.tables[Counter::BytesWritten].div_ceil(1024));
    }
}
