//! Result rows that are held back until no participant can be waiting for this one.

use super::env::Env;
use super::kind::Side;
use super::output::Output;
use super::plan::Plan;
use crate::rows::{Batch, Layout, Row, Staging};
use crate::storage::{Scan, Spool};

/// Rows of one side that belong in the result as they are.
pub struct Held {
    spool: Spool,
    side: Side,
    pub matched: bool,
    has_partial_nulls: bool,
}

impl Held {
    pub fn plain(env: &Env, side: Side, matched: bool) -> Self {
        Self { spool: Spool::new(env.budget.spool()), side, matched, has_partial_nulls: false }
    }

    /// # Safety
    /// The spool must hold probe rows in the `partial_null` layout.
    pub unsafe fn partial_null(spool: Spool, matched: bool) -> Self {
        Self { spool, side: Side::Probe, matched, has_partial_nulls: true }
    }

    pub fn emptied(&self) -> Self {
        Self { spool: Spool::default(), ..*self }
    }

    fn layout<'a>(&self, plan: &'a Plan) -> &'a Layout {
        let layouts = plan.layouts(self.side);
        if self.has_partial_nulls { &layouts.partial_null } else { &layouts.plain }
    }

    /// # Safety
    /// The batch must be a valid batch of this side.
    pub unsafe fn add(&mut self, env: &mut Env, batch: &Batch, chosen: &[u32], staging: &mut Staging) {
        let layout = self.layout(env.plan);
        // SAFETY: the caller vouches for the batch, and `pack` lays the rows end to end.
        unsafe {
            layout.pack(batch, chosen, staging);
            self.spool.extend_adjacent(env, layout, &staging.rows);
        }
    }
}

pub struct Drain {
    /// Reads the last of `held`.
    scan: Option<Scan>,
    held: Vec<Held>,
    rows: Vec<Row>,
    scratch: Vec<usize>,
}

impl Drain {
    pub fn new(held: Vec<Held>) -> Self {
        Self { scan: None, held, rows: Vec::new(), scratch: Vec::new() }
    }

    #[inline(never)]
    pub fn advance(&mut self, env: &mut Env, output: &mut Output) -> bool {
        while let Some(held) = self.held.last() {
            let layout = held.layout(env.plan);
            let scan = self.scan.get_or_insert_with(|| held.spool.scan());
            // SAFETY: the spool has rows of this layout, and is not dropped before its scan.
            if unsafe { scan.next_rows(env, layout, &mut self.rows) } {
                // SAFETY: the scan has just given the rows.
                unsafe {
                    layout.unpack(&self.rows, output.begin_single(held.side, self.rows.len()), &mut self.scratch)
                };
                output.matched[..self.rows.len()].fill(held.matched);
                return true;
            }
            self.scan = None;
            self.held.pop();
        }
        false
    }
}
