//! The engine's output as columns of the scan tuple.

use pgrx::pg_sys;
use winnow_engine::join::{Kind, Output, Side};
use winnow_engine::rows::Column;

use super::layout::{Layout, Origin};
use crate::expr::datum::Arena;
use crate::expr::{numeric, strings};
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
            (0..capacity).for_each(|row| self.nulls.set_null(row));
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

/// Makes varlenas of the keys of strings, or of numerics with these scales.
///
/// # Safety
/// The first `len` keys must be live.
unsafe fn restore(keys: &Column, scales: Option<&Column>, len: usize, values: &mut Column, arena: &mut Arena) {
    let mut buffer = Vec::new();
    for row in 0..len {
        if keys.nulls[row] {
            values.set_null(row);
            continue;
        }
        // The copies of a row come together, and may be a whole batch of one large value.
        if row > 0 && (keys.words[row], keys.lens[row]) == (keys.words[row - 1], keys.lens[row - 1]) {
            (values.words[row], values.lens[row]) = (values.words[row - 1], values.lens[row - 1]);
            continue;
        }
        // SAFETY: the caller vouches for it.
        let key = unsafe { std::slice::from_raw_parts(keys.words[row] as *const u8, keys.lens[row] as usize) };
        let contents = match scales {
            Some(scales) => {
                buffer.clear();
                numeric::from_key(key, scales.words[row] as u16, &mut buffer);
                &buffer[..]
            }
            None => strings::from_key(key, &mut buffer),
        };
        let value = arena.allocate(pg_sys::VARHDRSZ + contents.len());
        value[pg_sys::VARHDRSZ..].copy_from_slice(contents);
        // SAFETY: the value has room for a header.
        unsafe { pgrx::varlena::set_varsize_4b(value.as_mut_ptr().cast(), value.len() as i32) };
        (values.words[row], values.lens[row]) = (value.as_ptr() as u64, value.len() as u32);
    }
}
