//! Computing the key columns of a batch.

use pgrx::pg_sys::{ExprContext, ExprState, Node, PlanState, varlena};
use pgrx::varlena::{varatt_is_1b, varatt_is_1b_e, varsize_1b};
use winnow_engine::rows::{Batch, Column, copy_bytes};

use super::datum::{self, Arena, Type, is_toasted, without_padding};
use super::equality::{Equality, KeyEncoding};
use super::{containers, numeric, strings};
use crate::pg::error::{Guard, check_interrupts, guard};
use crate::pg::executor::{Function, evaluate, in_context, reset, set_value};
use crate::pg::{Pg, sys};

/// How one key is made, and where in the batch it goes.
pub struct KeyColumns<'e> {
    pub equality: Equality,
    /// The value is the operator's left argument.
    pub is_left: bool,
    /// A row in which it is NULL matches nothing.
    pub is_strict: bool,
    /// The expression to evaluate, unless the value is a column of the child.
    pub expr: Option<Pg<'e, Node>>,
    pub value: usize,
    pub kind: Type,
    /// The column that the engine gets. It is `value` where that needs no change.
    pub key: usize,
    /// The column for a numeric's scale, if that is wanted.
    pub scale: Option<usize>,
}

struct Step<'e> {
    encoding: KeyEncoding,
    expr: Option<Pg<'e, ExprState>>,
    /// The values of strict keys that are known by now. In `ON f.k = s.k AND f.day::int = s.day`, stock does not
    /// cast the day of a row whose `k` is NULL.
    earlier: Vec<usize>,
    hash: Option<Function<'e>>,
    kind: Type,
    value: usize,
    key: usize,
    scale: Option<usize>,
}

/// The most rows that a batch may have, and about the most bytes.
#[derive(Clone, Copy, Default)]
pub struct BatchSize {
    pub rows: usize,
    pub bytes: usize,
}

pub struct Keys<'e> {
    steps: Vec<Step<'e>>,
    inputs: Vec<(usize, usize)>,
}

impl<'e> Keys<'e> {
    /// `inputs` are the scan tuple's columns that the expressions read, each with its column in the batch.
    ///
    /// # Safety
    /// The expressions must be from the parent's plan.
    pub unsafe fn new(parent: Pg<'e, PlanState>, keys: &[KeyColumns<'e>], inputs: Vec<(usize, usize)>) -> Self {
        let steps = keys.iter().enumerate().map(
            |(index, &KeyColumns { equality, is_left, expr, value, kind, key, scale, .. })| {
                let is_known =
                    |&(other, key): &(usize, &KeyColumns)| key.is_strict && (key.expr.is_none() || other < index);
                let earlier = keys.iter().enumerate().filter(is_known).map(|(_, key)| key.value).collect();
                let encoding = equality.encoding();
                // SAFETY: the caller vouches for it, and the current memory context lasts as long as the parent.
                let (expr, hash) = unsafe {
                    let expr = expr.and_then(|expr| sys::ExecInitExpr(Some(expr), Some(parent)));
                    (expr, (encoding == KeyEncoding::Hashed).then(|| equality.prepare_hash(is_left)))
                };
                Step { encoding, expr, earlier, hash, kind, value, key, scale }
            },
        );
        Self { steps: steps.filter(|step| step.expr.is_some() || step.value != step.key).collect(), inputs }
    }

    pub fn is_trivial(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn has_expressions(&self) -> bool {
        self.steps.iter().any(|step| step.expr.is_some())
    }

    /// The keys are in the arena or in the per-tuple memory of `lasting`. If they are large, it shortens the batch.
    ///
    /// # Safety
    /// The batch must have been read from the child that the columns describe, and `context` have a scan slot of the parent.
    pub unsafe fn compute(
        &mut self,
        batch: &mut Batch,
        lasting: Pg<ExprContext>,
        context: Pg<ExprContext>,
        arena: &mut Arena,
        size: BatchSize,
    ) {
        for step in &mut self.steps {
            // SAFETY: the caller vouches for it, and each step knows the type of its values.
            unsafe {
                if let Some(expr) = step.expr {
                    if !batch.columns[step.value].is_used() {
                        batch.columns[step.value] = Column::new(size.rows);
                    }
                    guard(|guard| {
                        in_context(context.ecxt_per_tuple_memory(), || {
                            step.evaluate(guard, (expr, context), &self.inputs, batch, arena, size.bytes)
                        })
                    });
                }
                if let Ok([values, keys]) = batch.columns.get_disjoint_mut([step.value, step.key]) {
                    in_context(lasting.ecxt_per_tuple_memory(), || step.encode(values, keys, batch.len, arena));
                }
                if let Some(Ok([values, scales])) =
                    step.scale.map(|scale| batch.columns.get_disjoint_mut([step.value, scale]))
                {
                    let scale = |word: u64| if word == 0 { 0 } else { numeric::scale(contents(word)).into() };
                    let rows = scales.words.iter_mut().zip(&values.words[..batch.len]);
                    in_context(lasting.ecxt_per_tuple_memory(), || rows.for_each(|(to, &word)| *to = scale(word)));
                }
            }
        }
    }
}

impl Step<'_> {
    /// # Safety
    /// As for [`Keys::compute`], and see [`Guard`].
    unsafe fn evaluate(
        &self,
        guard: Guard,
        (expr, context): (Pg<ExprState>, Pg<ExprContext>),
        inputs: &[(usize, usize)],
        batch: &mut Batch,
        arena: &mut Arena,
        max_bytes: usize,
    ) {
        let (slot, mut bytes) = (context.ecxt_scantuple(), 0);
        batch.columns[self.value].clear_nulls();
        for row in 0..batch.len {
            if bytes >= max_bytes {
                batch.len = row;
                return;
            }
            if self.earlier.iter().any(|&column| batch.columns[column].nulls[row]) {
                batch.columns[self.value].set_null(row);
                continue;
            }
            check_interrupts();
            // SAFETY: the slot gets every column that the expression reads, and the result is copied before the next reset.
            unsafe {
                for &(position, column) in inputs {
                    set_value(slot, position, batch.columns[column].words[row], batch.columns[column].nulls[row]);
                }
                reset(guard, context);
                let ((value, is_null), results) = (evaluate(guard, expr, context), &mut batch.columns[self.value]);
                self.kind.put(results, row, value, is_null);
                if !self.kind.by_value {
                    arena.adopt(results, row..row + 1, self.kind);
                    bytes += self.kind.full_size(results, row);
                }
            }
        }
    }

    /// # Safety
    /// The first `len` values must be live, and of the step's type.
    #[inline(never)]
    unsafe fn encode(&mut self, values: &Column, keys: &mut Column, len: usize, arena: &mut Arena) {
        #[inline(always)]
        fn each(values: &Column, keys: &mut Column, len: usize, mut key: impl FnMut(u64) -> (u64, usize)) {
            keys.clear_nulls();
            if values.has_nulls {
                keys.nulls[..len].copy_from_slice(&values.nulls[..len]);
                keys.has_nulls = true;
            }
            let targets = keys.words[..len].iter_mut().zip(&mut keys.lens);
            for ((word, len), (&value, &is_null)) in targets.zip(values.words.iter().zip(&values.nulls)) {
                let made = if is_null { (0, 0) } else { key(value) };
                (*word, *len) = (made.0, made.1 as u32);
            }
        }
        let slice = |bytes: &[u8]| (bytes.as_ptr() as u64, bytes.len());
        // SAFETY: the values have the type that the encoding is for.
        unsafe {
            match self.encoding {
                KeyEncoding::Float if self.kind.len == 4 => {
                    each(values, keys, len, |word| float_key(f32::from_bits(word as u32).into()))
                }
                KeyEncoding::Float => each(values, keys, len, |word| float_key(f64::from_bits(word))),
                KeyEncoding::String => each(values, keys, len, |word| slice(strings::key(contents(word), arena))),
                KeyEncoding::PaddedString => {
                    each(values, keys, len, |word| slice(strings::key(without_padding(contents(word)), arena)))
                }
                KeyEncoding::Numeric => {
                    // What the arena has given out stays where it is.
                    let mut spare =
                        (*std::ptr::from_mut(arena.allocate(numeric::SHORT_KEY * len))).as_chunks_mut().0.iter_mut();
                    each(values, keys, len, |word| {
                        slice(numeric::key(contents(word), spare.next().expect("one for each row"), arena))
                    })
                }
                KeyEncoding::Jsonb | KeyEncoding::Array(_) => {
                    let mut buffer = Vec::new();
                    each(values, keys, len, |word| {
                        buffer.clear();
                        match self.encoding {
                            KeyEncoding::Array(elements) => {
                                containers::array_key(contents(word), elements, &mut buffer)
                            }
                            _ => containers::jsonb_key(contents(word), &mut buffer),
                        }
                        let key = arena.allocate(buffer.len());
                        key.copy_from_slice(&buffer);
                        // SAFETY: what the arena has given out stays where it is.
                        slice(strings::key(&*std::ptr::from_ref(key), arena))
                    })
                }
                KeyEncoding::Hashed => {
                    let hash = self.hash.as_mut().expect("a hashed key has a function");
                    guard(|guard| {
                        each(values, keys, len, |word| {
                            check_interrupts();
                            (hash.call(guard, [word]).unwrap_or(0) as i32 as u64, 0)
                        })
                    });
                }
                KeyEncoding::Integer(_) | KeyEncoding::Uuid | KeyEncoding::Raw => {
                    unreachable!("these values are their own keys")
                }
            }
        }
    }
}

/// Makes varlenas of the keys of strings, or of numerics with these scales.
///
/// # Safety
/// The first `len` keys must be live.
pub unsafe fn restore(keys: &Column, scales: Option<&Column>, len: usize, values: &mut Column, arena: &mut Arena) {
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
        copy_bytes(arena.allocate_varlena(contents.len(), values, row), contents);
    }
}

fn float_key(value: f64) -> (u64, usize) {
    // Adding zero turns -0 into 0.
    (if value.is_nan() { f64::NAN } else { value + 0.0 }.to_bits(), 0)
}

/// The bytes of a varlena, detoasted into the current memory context if need be.
///
/// # Safety
/// The word must be the address of a varlena. That and the context must outlive the slice.
#[inline(always)]
unsafe fn contents<'a>(word: u64) -> &'a [u8] {
    let value = word as *mut varlena;
    // SAFETY: the caller vouches for the value.
    unsafe {
        if varatt_is_1b(value) && !varatt_is_1b_e(value) {
            return std::slice::from_raw_parts(value.cast::<u8>().add(1), varsize_1b(value) - 1);
        }
        datum::contents(if is_toasted(value) { sys::detoast_attr(value) as u64 } else { word })
    }
}
