//! What each kind of join means, by nested loops.

use winnow_engine::join::{Kind, MatchCheck, NullRule, SideSpec, Spec};
use winnow_engine::rows::Field;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Null,
    Int(i64),
    Bytes(Vec<u8>),
}

pub type Tuple = Vec<Value>;

/// The payload columns of the build and the probe row, and the mark.
pub type ResultRow = (Option<Tuple>, Option<Tuple>, Option<bool>);

#[derive(Clone, Debug)]
pub struct Case {
    pub spec: Spec,
    pub inputs: Vec<Vec<Tuple>>,
}

/// Confirmation reads the last column of each side.
pub fn confirm(kind: MatchCheck, build: &Value, probe: &Value, nulls: NullRule) -> bool {
    match kind {
        MatchCheck::Nothing => true,
        MatchCheck::Keys => equal(build, probe, nulls),
        MatchCheck::Residual => *build != Value::Null && *probe != Value::Null && build < probe,
    }
}

fn equal(a: &Value, b: &Value, nulls: NullRule) -> bool {
    match nulls {
        NullRule::MatchesNothing => *a != Value::Null && a == b,
        NullRule::MatchesNull => a == b,
        NullRule::MatchesAnything => *a == Value::Null || *b == Value::Null || a == b,
    }
}

pub fn last_rule(spec: &Spec) -> NullRule {
    spec.keys.last().map_or(NullRule::MatchesNothing, |key| key.nulls)
}

fn matches(spec: &Spec, build: &Tuple, probe: &Tuple) -> bool {
    let [b, p] = &spec.sides;
    spec.keys.iter().enumerate().all(|(k, key)| equal(&build[b.keys[k]], &probe[p.keys[k]], key.nulls))
        && confirm(spec.check, &build[build.len() - 1], &probe[probe.len() - 1], last_rule(spec))
}

fn payload(side: &SideSpec, tuple: &Tuple) -> Option<Tuple> {
    Some(side.payload.iter().map(|&column| tuple[column].clone()).collect())
}

pub fn expected(Case { spec, inputs }: &Case) -> Vec<ResultRow> {
    let (build, probe) = (&inputs[0], &inputs[1]);
    let build_row = |tuple| payload(&spec.sides[0], tuple);
    let probe_row = |tuple| payload(&spec.sides[1], tuple);
    let has_probe = |b: &Tuple| probe.iter().any(|p| matches(spec, b, p));
    let has_build = |p: &Tuple| build.iter().any(|b| matches(spec, b, p));
    let builds = |matched| build.iter().filter(move |b| has_probe(b) == matched).map(|b| (build_row(b), None, None));
    let probes = |matched| probe.iter().filter(move |p| has_build(p) == matched).map(|p| (None, probe_row(p), None));
    let pairs = || {
        let all = build.iter().flat_map(|b| probe.iter().map(move |p| (b, p)));
        all.filter(|(b, p)| matches(spec, b, p)).map(|(b, p)| (build_row(b), probe_row(p), None))
    };
    let mut rows: Vec<ResultRow> = match spec.kind {
        Kind::Semi | Kind::SemiPaired => probes(true).collect(),
        Kind::Anti => probes(false).collect(),
        Kind::Mark => probe.iter().map(|p| (None, probe_row(p), Some(has_build(p)))).collect(),
        Kind::ReverseSemi | Kind::ReverseSemiPaired => builds(true).collect(),
        Kind::ReverseAnti => builds(false).collect(),
        Kind::ReverseMark => build.iter().map(|b| (build_row(b), None, Some(has_probe(b)))).collect(),
        Kind::Inner => pairs().collect(),
        Kind::ProbeOuter => pairs().chain(probes(false)).collect(),
        Kind::BuildOuter => pairs().chain(builds(false)).collect(),
        Kind::Full => pairs().chain(builds(false)).chain(probes(false)).collect(),
        kind => {
            let is_first = |index: usize| !build[..index].iter().any(|b| matches(spec, b, &build[index]));
            let groups = (0..build.len()).filter(|&index| is_first(index)).map(|index| &build[index]);
            groups
                .flat_map(|group| {
                    let mut counts =
                        inputs.iter().map(|input| input.iter().filter(|t| matches(spec, group, t)).count());
                    let own = counts.next().unwrap();
                    let copies = match kind {
                        Kind::Intersect => counts.min().unwrap().min(1),
                        Kind::IntersectAll => counts.min().unwrap().min(own),
                        Kind::Except => usize::from(counts.sum::<usize>() == 0),
                        _ => own.saturating_sub(counts.sum()),
                    };
                    std::iter::repeat_n((build_row(group), None, None), copies)
                })
                .collect()
        }
    };
    rows.sort();
    rows
}

/// Which partner a paired semi join shows is not fixed. This checks that it is one, and drops it.
pub fn without_partners(case: &Case, rows: &mut [ResultRow]) {
    let spec = &case.spec;
    if !matches!(spec.kind, Kind::SemiPaired | Kind::ReverseSemiPaired) {
        return;
    }
    let inner = expected(&Case { spec: Spec { kind: Kind::Inner, ..spec.clone() }, inputs: case.inputs.clone() });
    for row in rows {
        assert!(inner.binary_search(row).is_ok(), "{row:?} is not a matching pair");
        *if spec.kind == Kind::SemiPaired { &mut row.0 } else { &mut row.1 } = None;
    }
}

/// The `n`th value of a field. Zero is the value that packs like a NULL.
pub fn value(field: Field, n: u64, spread: u64) -> Value {
    match field {
        Field::Word(bytes) => {
            let unused = 64 - 8 * u32::from(bytes);
            let signed = if n.is_multiple_of(2) { n / 2 } else { !(n / 2) };
            Value::Int((signed.wrapping_mul(spread) << unused) as i64 >> unused)
        }
        Field::Pair => Value::Bytes([n / 3, n % 3].map(u64::to_le_bytes).concat()),
        Field::Bytes => {
            let len = if n % 97 == 96 { 700 } else { n % 5 * 3 };
            let digits = if n < 5 { String::new() } else { n.to_string() };
            Value::Bytes([digits.into_bytes(), vec![0; len as usize]].concat())
        }
    }
}
