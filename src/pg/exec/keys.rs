//! Computing the key columns of a batch.

use pgrx::pg_sys::{ExprContext, ExprState, INT4OID, PlanState, varlena};
use pgrx::varlena::{varatt_is_1b, varatt_is_1b_e, varsize_1b};
use winnow_engine::{Batch, Column, Plan, Side};

use super::calls::{Function, evaluate, in_context, reset, set_value};
use super::columns::SideColumns;
use super::datum::{self, Arena, Type, is_toasted, without_padding};
use super::numeric;
use crate::pg::equality::Method;
use crate::pg::error::check_interrupts;
use crate::pg::node::Pg;
use crate::pg::spec::NodeSpec;
use crate::pg::sys;
use crate::pg::unguarded;

struct Step {
    method: Method,
    expr: Option<Pg<ExprState>>,
    hash: Option<Function>,
    kind: Type,
    value: usize,
    key: usize,
    scale: Option<usize>,
}

pub struct Keys {
    steps: Vec<Step>,
    inputs: Vec<(usize, usize)>,
    batch_rows: usize,
    batch_bytes: usize,
}

impl Keys {
    pub fn new(parent: Pg<PlanState>, spec: &NodeSpec, side: Side, columns: &SideColumns) -> Self {
        let steps = spec.keys.iter().zip(&columns.keys).map(|(key, columns)| {
            let (equality, is_left) = (key.equality, key.build_is_left == (side == Side::Build));
            let [hash, kind] = [equality.hash_functions, equality.types].map(|pair| pair[usize::from(!is_left)]);
            Step {
                method: equality.method,
                // SAFETY: the expression is from the parent's plan.
                expr: columns.expr.map(|expr| Pg::of(unsafe { sys::ExecInitExpr(expr.raw().cast(), parent.raw()) })),
                hash: (equality.method == Method::Hashed)
                    .then(|| Function::with_types(hash, &[kind], INT4OID, equality.collation)),
                kind: columns.kind,
                value: columns.value,
                key: columns.key,
                scale: columns.scale,
            }
        });
        let steps = steps.filter(|step| step.expr.is_some() || step.value != step.key).collect();
        Self { steps, inputs: columns.key_inputs.clone(), batch_rows: 0, batch_bytes: 0 }
    }

    pub fn fit_to(&mut self, plan: &Plan) {
        (self.batch_rows, self.batch_bytes) = (plan.batch_rows(), plan.batch_bytes());
    }

    pub fn is_trivial(&self) -> bool {
        self.steps.is_empty()
    }

    /// The keys are in the arena or in the per-tuple memory of `lasting`. If they are large, it shortens the batch.
    ///
    /// # Safety
    /// The batch must have been read from this side, `context` have a scan slot, and the caller be under a guard.
    pub unsafe fn compute(
        &mut self,
        batch: &mut Batch,
        lasting: Pg<ExprContext>,
        context: Pg<ExprContext>,
        arena: &mut Arena,
    ) {
        for step in &mut self.steps {
            // SAFETY: the caller vouches for it, and each step knows the type of its values.
            unsafe {
                if let Some(expr) = step.expr {
                    if !batch.columns[step.value].is_used() {
                        batch.columns[step.value] = Column::new(self.batch_rows);
                    }
                    in_context(context.ecxt_per_tuple_memory, || {
                        step.evaluate(expr, &self.inputs, batch, context, arena, self.batch_bytes)
                    });
                }
                if let Ok([values, keys]) = batch.columns.get_disjoint_mut([step.value, step.key]) {
                    in_context(lasting.ecxt_per_tuple_memory, || step.normalise(values, keys, batch.len, arena));
                }
                if let Some(Ok([values, scales])) =
                    step.scale.map(|scale| batch.columns.get_disjoint_mut([step.value, scale]))
                {
                    let scale = |word: u64| if word == 0 { 0 } else { numeric::scale(contents(word)).into() };
                    let rows = scales.words.iter_mut().zip(&values.words[..batch.len]);
                    in_context(lasting.ecxt_per_tuple_memory, || rows.for_each(|(to, &word)| *to = scale(word)));
                }
            }
        }
    }
}

impl Step {
    unsafe fn evaluate(
        &self,
        expr: Pg<ExprState>,
        inputs: &[(usize, usize)],
        batch: &mut Batch,
        context: Pg<ExprContext>,
        arena: &mut Arena,
        most_bytes: usize,
    ) {
        let (slot, mut bytes) = (Pg::of(context.ecxt_scantuple), 0);
        batch.columns[self.value].clear_nulls();
        for row in 0..batch.len {
            if bytes >= most_bytes {
                batch.len = row;
                return;
            }
            check_interrupts();
            // SAFETY: the slot gets every column that the expression reads, and the result is copied before the next reset.
            unsafe {
                for &(position, column) in inputs {
                    set_value(slot, position, batch.columns[column].words[row], batch.columns[column].nulls[row]);
                }
                reset(context);
                let ((value, is_null), results) = (evaluate(expr, context), &mut batch.columns[self.value]);
                self.kind.put(results, row, value, is_null);
                if !self.kind.by_value {
                    arena.adopt(results, row..row + 1, self.kind);
                    bytes += self.kind.full_size(results, row);
                }
            }
        }
    }

    #[inline(never)]
    unsafe fn normalise(&mut self, values: &Column, keys: &mut Column, len: usize, arena: &mut Arena) {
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
        // SAFETY: the values have the type that the method is for.
        unsafe {
            match self.method {
                Method::Float if self.kind.len == 4 => {
                    each(values, keys, len, |word| float_key(f32::from_bits(word as u32).into()))
                }
                Method::Float => each(values, keys, len, |word| float_key(f64::from_bits(word))),
                Method::String => each(values, keys, len, |word| slice(contents(word))),
                Method::PaddedString => each(values, keys, len, |word| slice(without_padding(contents(word)))),
                Method::Numeric => {
                    // What the arena has given out stays where it is.
                    let mut spare =
                        (*std::ptr::from_mut(arena.allocate(numeric::SHORT_KEY * len))).as_chunks_mut().0.iter_mut();
                    each(values, keys, len, |word| {
                        slice(numeric::key(contents(word), spare.next().expect("one for each row"), arena))
                    })
                }
                Method::Hashed => {
                    let hash = self.hash.as_mut().expect("a hashed key has a function");
                    each(values, keys, len, |word| {
                        check_interrupts();
                        (hash.call([word]).unwrap_or(0) as i32 as u64, 0)
                    });
                }
                Method::Integer(_) | Method::Uuid | Method::Raw => unreachable!("these values are their own keys"),
            }
        }
    }
}

fn float_key(value: f64) -> (u64, usize) {
    // Adding zero turns -0 into 0.
    (if value.is_nan() { f64::NAN } else { value + 0.0 }.to_bits(), 0)
}

/// The bytes of a varlena, detoasted into the current memory context if need be.
#[inline(always)]
unsafe fn contents<'a>(word: u64) -> &'a [u8] {
    let value = word as *mut varlena;
    // SAFETY: the caller vouches for the value.
    unsafe {
        if varatt_is_1b(value) && !varatt_is_1b_e(value) {
            return std::slice::from_raw_parts(value.cast::<u8>().add(1), varsize_1b(value) - 1);
        }
        datum::contents(if is_toasted(value) { unguarded::detoast_attr(value) as u64 } else { word })
    }
}
