//! Timing statements against each other.

use std::fmt;

use anyhow::{Result, bail, ensure};

use crate::{Answer, Session};

const TIMED_OUT: &str = "57014";

pub fn progress(message: &str) {
    eprintln!("==> {message}");
}

#[derive(Clone, Copy)]
pub enum Timing {
    Milliseconds(f64),
    /// It ran past this many seconds.
    Over(u32),
}

impl Timing {
    pub fn milliseconds(self) -> f64 {
        match self {
            Timing::Milliseconds(time) => time,
            Timing::Over(seconds) => f64::from(seconds) * 1000.0,
        }
    }

    /// Times `(settings, statement)` pairs in turn, `rounds` times after one round to warm up, and returns
    /// their medians. Changes are rolled back. All that finish must give the same answer.
    pub fn compare(
        session: &mut Session,
        contenders: &[(&str, &str)],
        rounds: usize,
        limit: u32,
    ) -> Result<Vec<Timing>> {
        Self::compare_groups(session, contenders, contenders.len(), rounds, limit, || Ok(()))
    }

    /// The same, where answers must agree only within each run of `group_size` contenders.
    pub fn compare_groups(
        session: &mut Session,
        contenders: &[(&str, &str)],
        group_size: usize,
        rounds: usize,
        limit: u32,
        mut before_round: impl FnMut() -> Result<()>,
    ) -> Result<Vec<Timing>> {
        let mut times: Vec<Option<Vec<f64>>> = vec![Some(Vec::new()); contenders.len()];
        let mut agreed: Vec<Option<Answer>> = vec![None; contenders.len()];
        for _ in 0..=rounds {
            before_round()?;
            for ((index, &(settings, statement)), times) in
                contenders.iter().enumerate().zip(&mut times).filter(|(_, times)| times.is_some())
            {
                session.try_run(&format!("BEGIN; SET statement_timeout = '{limit}s'; {settings}"))?;
                let (answer, time) = session.timed_answer(statement);
                session.roll_back()?;
                match &answer {
                    Answer::Error { code, .. } if code == TIMED_OUT => *times = None,
                    Answer::Error { .. } => bail!("{answer:?} in {statement}"),
                    Answer::Rows(..) => {
                        ensure!(
                            *agreed[index / group_size].get_or_insert_with(|| answer.clone()) == answer,
                            "answers differ under {settings} in {statement}"
                        );
                        times.iter_mut().for_each(|times| times.push(time));
                    }
                }
            }
        }
        Ok(times
            .into_iter()
            .map(|times| times.map_or(Timing::Over(limit), |mut times| Self::median(&mut times[1..])))
            .collect())
    }

    pub fn median(times: &mut [f64]) -> Timing {
        times.sort_by(f64::total_cmp);
        Timing::Milliseconds(times[times.len() / 2])
    }
}

pub fn geometric_mean(ratios: impl Iterator<Item = f64>) -> f64 {
    let (count, sum) = ratios.fold((0.0, 0.0), |(count, sum), ratio| (count + 1.0, sum + ratio.ln()));
    (sum / count).exp()
}

impl fmt::Display for Timing {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Timing::Milliseconds(time) => write!(out, "{time:.*} ms", if time < 10.0 { 2 } else { 0 }),
            Timing::Over(seconds) => write!(out, "over {seconds} s"),
        }
    }
}
