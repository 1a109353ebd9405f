//! The engine's output as columns of the scan tuple.

use pgrx::pg_sys;
use winnow_engine::join::{Kind, Output, Side};
use winnow_engine::rows::Column;

use super::layout::{Layout, Origin};
use crate::expr::datum::Arena;
use crate::expr::keys::restore;
use crate::node::Started;

pub struct Returned {
    /// Each with room for values that the engine does not have in this form.
    columns: Vec<(Origin, Column)>,
    nulls: Column,
    arena: Arena,
}

impl Returned {
    pub fn new(node: &Started, kind: Kind, layout: &Layout) -> Self {
        let columns = node.returned().iter().map(|&position| {
            let entry = node.scan().custom_scan_tlist().get(position).expect("a column of the scan tuple");
            // A mark join's only inner output of this type is its mark.
            (layout.returned_origin(kind, position, entry.expr().result_type() == pg_sys::BOOLOID), Column::default())
        });
        Self { columns: columns.collect(), nulls: Column::default(), arena: Arena::default() }
    }

    pub fn free_buffers(&mut self) {
        (self.nulls, self.arena) = Default::default();
        self.columns.iter_mut().for_each(|(_, own)| *own = Column::default());
    }

    /// # Safety
    /// The output must be live, and have the columns of the layout.
    pub unsafe fn load(&mut self, output: &Output) {
        let capacity = output.matched.len();
        let is_absent = |&(origin, _): &(Origin, Column)| match origin {
            Origin::Column(side, _) => output.side(side).is_none(),
            origin => origin == Origin::Null,
        };
        if self.nulls.words.len() < output.len && self.columns.iter().any(is_absent) {
            self.nulls = Column::new(capacity);
            self.nulls.fill_nulls(capacity);
        }
        self.arena.reset();
        for (origin, own) in
            self.columns.iter_mut().filter(|(origin, _)| matches!(origin, Origin::Mark | Origin::Key(..)))
        {
            if own.words.len() < output.len {
                *own = Column::new(capacity);
            }
            own.clear_nulls();
            if let Origin::Key(column, scale) = *origin {
                let columns = &output.sides[Side::Build as usize].columns;
                // SAFETY: the caller vouches for the output.
                unsafe {
                    restore(&columns[column], scale.map(|scale| &columns[scale]), output.len, own, &mut self.arena)
                };
            } else {
                let marks = &output.matched[..output.len];
                own.words.iter_mut().zip(marks).for_each(|(word, &matched)| *word = matched.into());
                own.nulls.iter_mut().zip(marks).for_each(|(null, &matched)| *null = !matched);
                own.has_nulls = true;
            }
        }
    }

    /// The side and the column that a returned one is.
    pub fn origin(&self, index: usize) -> Option<(Side, usize)> {
        match self.columns[index].0 {
            Origin::Column(side, column) => Some((side, column)),
            _ => None,
        }
    }

    /// `output` is the one that was last loaded.
    pub fn column<'c>(&'c self, index: usize, output: &'c Output) -> &'c Column {
        match self.columns[index] {
            (Origin::Column(side, column), _) => output.side(side).map_or(&self.nulls, |batch| &batch.columns[column]),
            (Origin::Null, _) => &self.nulls,
            (Origin::Mark | Origin::Key(..), ref own) => own,
        }
    }
}
