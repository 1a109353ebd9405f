//! Joining evicted partitions. Each is claimed by one participant, which finishes it alone.
//!
//! A partition that fits the budget takes one pass, with the smaller side in
//! the table. One that does not is divided again while that helps. What cannot
//! be divided, such as one hot key, takes a pass for each part that fits.

use super::env::Env;
use super::kind::Side;
use super::matcher::Roles;
use super::output::Output;
use super::pass::{Arena, Passes, words_to_store};
use crate::runtime::Counter;
use crate::storage::{Chain, Division, Scan, is_skewed};

/// Each level uses up a byte of the hash, and the table needs the low half.
const LAST_LEVEL: u32 = 3;

struct Task {
    chains: [Vec<Chain>; 2],
    level: u32,
}

impl Task {
    fn rows(&self, side: Side) -> u64 {
        self.chains[side as usize].iter().map(|chain| chain.rows).sum()
    }

    fn smaller_side_rows(&self) -> u64 {
        self.rows(Side::Build).min(self.rows(Side::Probe))
    }
}

pub struct Grace {
    tasks: Vec<Task>,
    arena: Arena,
    passes: Passes,
    /// Blocks past this point of our file serve one claimed partition only.
    file_start: u64,
}

impl Grace {
    /// # Safety
    /// The last Probe phase must have ended. Nothing else may use the host's memory from now on.
    pub unsafe fn new(env: &Env) -> Self {
        Self {
            tasks: Vec::new(),
            arena: Arena::default(),
            passes: Passes::new(env.plan),
            file_start: env.participant.file.end,
        }
    }

    #[inline(never)]
    pub fn advance(&mut self, env: &mut Env, output: &mut Output) -> bool {
        // SAFETY: the arena serves `divide` only between partitions, and `new` was promised the host's memory.
        while !unsafe { self.passes.advance(env, &mut self.arena, output) } {
            match self.tasks.pop().or_else(|| self.claim(env)) {
                Some(task) => self.start(env, task),
                None => return false,
            }
        }
        true
    }

    fn claim(&mut self, env: &mut Env) -> Option<Task> {
        env.participant.file.end = self.file_start;
        let list = env.resident() + env.shared().next_to_join.add(1) as usize;
        (list < env.budget.partitions)
            .then(|| Task { chains: [Side::Build, Side::Probe].map(|side| env.state.chains(list, side)), level: 0 })
    }

    fn start(&mut self, env: &mut Env, task: Task) {
        let (plan, kind) = (env.plan, env.plan.spec.kind);
        let has_result =
            |side: Side| task.rows(side) > 0 && (task.rows(side.other()) > 0 || kind.keeps(side).wants(false));
        if !has_result(Side::Build) && !has_result(Side::Probe) {
            return;
        }
        let room = Arena::limit(plan);
        let need = |swapped: bool| {
            let roles = Roles::new(plan, swapped);
            words_to_store(plan, roles, &task.chains[roles.stored_side as usize])
        };
        let (straight, swapped) = (need(false), need(true));
        // A swap costs a copy of each row, so it must save a good deal or avoid a division.
        let mut swaps = swapped < straight / 2 || (swapped < straight && straight > room);
        let needed = if swaps { swapped } else { straight };
        if needed > room && task.level < LAST_LEVEL {
            return self.divide(env, task, needed.div_ceil(room));
        }
        if needed > room
            && !plan.needs_confirmation()
            && (kind.settles_probe_row_once() || kind.settles_build_row_once())
        {
            // Stream the side that one match settles.
            // Its rows drop out of later passes, so a hot key takes linear time.
            swaps = kind.settles_build_row_once();
        }
        env.count(Counter::SideSwaps, swaps.into());
        // SAFETY: a task's chains were published in the Flush and Probe phases, or written by `divide`.
        unsafe { self.passes.start(plan, swaps, task.chains) };
    }

    fn divide(&mut self, env: &mut Env, task: Task, min_parts: usize) {
        let plan = env.plan;
        let parts = (2 * min_parts).next_power_of_two().min(plan.budget.partitions);
        let level = task.level + 1;
        env.count(Counter::Repartitions, 1);
        let mut children: Vec<Task> = (0..parts).map(|_| Task { chains: Default::default(), level }).collect();
        let division = Division { parts, level };
        for side in [Side::Build, Side::Probe] {
            let layout = &plan.layouts(side).keyed;
            let words = division.buffer_words(env);
            // SAFETY: no pass is under way.
            let buffers = unsafe { self.arena.with_words(env, words) };
            let scan = Scan::new(Vec::new(), task.chains[side as usize].clone());
            // SAFETY: the chains have this side's rows in this layout, and the buffers are the arena's.
            let spools = unsafe {
                division.run(env, layout, scan, buffers, |rows, hashes| plan.hasher.keys(layout, rows, hashes))
            };
            for (child, mut spool) in children.iter_mut().zip(spools) {
                child.chains[side as usize].push(spool.seal(env));
            }
        }
        let stored_rows = |task: &Task| match plan.spec.kind.mirrored() {
            Some(_) => task.smaller_side_rows(),
            None => task.rows(Side::Build),
        };
        for mut child in children {
            if is_skewed(stored_rows(&child), stored_rows(&task)) {
                child.level = LAST_LEVEL;
            }
            self.tasks.push(child);
        }
    }
}
