//! An Append as a source. It follows `ExecAppend`, so that pruning and the sharing of a Parallel Append are stock's.

use pgrx::pg_sys::AppendState;

use super::{Access, BatchSource, Sink, Source, Wanted, open};
use crate::pg::Pg;
use crate::pg::error::guard;
use crate::pg::executor::in_context;

pub struct AppendReader<'e> {
    append: Pg<'e, AppendState>,
    wanted: Vec<Wanted>,
    access: Access,
    /// A source for each subplan, opened when it is first chosen.
    sources: Vec<Option<Source<'e>>>,
}

impl<'e> AppendReader<'e> {
    /// # Safety
    /// As for [`open`]. The Append must have no asynchronous subplan.
    pub unsafe fn new(append: Pg<'e, AppendState>, wanted: &[Wanted], access: Access) -> Self {
        Self { append, wanted: wanted.to_vec(), access, sources: (0..append.as_nplans()).map(|_| None).collect() }
    }

    fn choose_next(&self) -> bool {
        let append = self.append.raw();
        // SAFETY: the Append has a subplan, and this is how it moves to the next.
        !self.sources.is_empty()
            && guard(|_| unsafe { (*append).choose_next_subplan.expect("an initialised Append")(append) })
    }
}

// SAFETY: the rows are those of the subplans, which have the Append's columns.
unsafe impl BatchSource for AppendReader<'_> {
    fn next_batch(&mut self, sink: &mut Sink) -> bool {
        let append = self.append;
        if !append.as_begun() {
            if !self.choose_next() {
                return false;
            }
            // SAFETY: a subplan has been chosen.
            unsafe { set!(append, as_begun: true) };
        }
        loop {
            let index = append.as_whichplan() as usize;
            // SAFETY: `sources` is as long as `appendplans`, and the caller of `new` vouches for the rest.
            let source = self.sources[index].get_or_insert_with(|| unsafe {
                let subplan = Pg::new(*(*append.raw()).appendplans.add(index));
                in_context(append.state().es_query_cxt(), || open(subplan, &self.wanted, self.access))
            });
            if source.next_batch(sink) {
                return true;
            }
            if !self.choose_next() {
                return false;
            }
            // The rows of a small subplan may be all that the reader needs, so they do not wait for a slow one.
            if sink.batch.len > 0 {
                return true;
            }
        }
    }

    fn rescan(&mut self) {
        self.sources.iter_mut().flatten().for_each(|source| source.rescan());
    }
}
