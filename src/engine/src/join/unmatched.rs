//! The unmatched scan: after the probe, returning the build rows that the kind keeps, by their match bits or counts.

use super::counts;
use super::env::Env;
use super::kind::Side;
use super::matcher::{Roles, is_marked};
use super::output::Output;
use crate::rows::{Row, select};
use crate::storage::Scan;

pub struct UnmatchedScan {
    scan: Scan,
    rows: Vec<Row>,
    /// Groups of a set operation, with the copies still to be returned.
    groups: Vec<(Row, u64)>,
    scratch: Vec<usize>,
}

impl UnmatchedScan {
    pub fn new(scan: Scan) -> Self {
        Self { scan, rows: Vec::new(), groups: Vec::new(), scratch: Vec::new() }
    }

    /// # Safety
    /// As for [`Scan::next_rows`], with the layout of `roles`. It has rows only for a kind that keeps build rows.
    #[inline(never)]
    pub unsafe fn advance(&mut self, env: &mut Env, roles: Roles, output: &mut Output) -> bool {
        self.rows.clear();
        while self.rows.is_empty() {
            if !self.groups.is_empty() {
                take_copies(&mut self.groups, env.budget.batch_rows, &mut self.rows);
                continue;
            }
            // SAFETY: the caller vouches for it.
            if !unsafe { self.scan.next_rows(env, roles.stored, &mut self.rows) } {
                return false;
            }
            if roles.kind.is_set_operation() {
                // SAFETY: the scan has just given the rows.
                self.groups
                    .extend(self.rows.drain(..).rev().map(|row| (row, unsafe { counts::copies(env.plan, (row, 1)) })));
                select(&mut self.groups, |(_, copies)| copies > 0);
            } else {
                let wanted = [false, true].map(|matched| roles.kind.keeps(Side::Build).wants(matched));
                // SAFETY: a join that keeps build rows has linked rows.
                select(&mut self.rows, |row| wanted[usize::from(unsafe { is_marked(row) })]);
            }
        }
        if roles.kind.marked_side().is_some() {
            // SAFETY: as above.
            output.matched.iter_mut().zip(&self.rows).for_each(|(mark, &row)| *mark = unsafe { is_marked(row) });
        }
        // SAFETY: the rows are from the scan's last batch, since it is not read while `groups` has any.
        unsafe {
            roles.stored.unpack(&self.rows, output.begin_single(roles.stored_side, self.rows.len()), &mut self.scratch)
        };
        true
    }
}

/// Makes `out` up to `limit` copies of the last groups, which come with the copies that they still owe.
pub fn take_copies<T: Copy>(groups: &mut Vec<(T, u64)>, limit: usize, out: &mut Vec<T>) {
    out.clear();
    while out.len() < limit
        && let Some((group, copies)) = groups.pop()
    {
        let taken = copies.min((limit - out.len()) as u64);
        out.extend(std::iter::repeat_n(group, taken as usize));
        if taken < copies {
            groups.push((group, copies - taken));
        }
    }
}
