//! A benchmark file: statements that make its tables, `-- query`, and perhaps `-- by hand` with an expert's rewrite.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::progress;
use crate::{Server, Session};

pub struct Workload {
    pub name: String,
    setup: String,
    pub query: String,
    pub by_hand: Option<String>,
    /// The speed-up over stock's best that it should reach.
    pub target: Option<String>,
}

pub fn all_in(folder: &str) -> Result<Vec<Workload>> {
    let mut paths = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder))?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().map(|path| Workload::read(path).with_context(|| format!("in {}", path.display()))).collect()
}

pub fn named(name: &str) -> Result<Workload> {
    let all =
        ["benchmarks", "statements", "workloads", "variants"].into_iter().map(all_in).collect::<Result<Vec<_>>>()?;
    all.into_iter()
        .flatten()
        .find(|workload| workload.name == name)
        .with_context(|| format!("there is no section or benchmark named {name}"))
}

impl Workload {
    fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path)?;
        let (setup, rest) = text.split_once("-- query\n").context("no query")?;
        let (query, by_hand) =
            rest.split_once("-- by hand\n").map_or((rest, None), |(query, by_hand)| (query, Some(by_hand.into())));
        Ok(Self {
            name: path.file_stem().context("no name")?.to_string_lossy().into(),
            target: setup.lines().find_map(|line| line.strip_prefix("-- target: ")).map(String::from),
            setup: setup.into(),
            query: query.into(),
            by_hand,
        })
    }

    /// Works out each `(N * :scale)`.
    fn scaled_setup(&self, scale: f64) -> Result<String> {
        let (mut script, mut rest) = (String::new(), self.setup.as_str());
        while let Some((before, after)) = rest.split_once(" * :scale)") {
            let (before, number) = before.rsplit_once('(').context("a number before :scale")?;
            script += &format!("{before}{}", (number.parse::<f64>()? * scale) as u64);
            rest = after;
        }
        Ok(script + rest)
    }

    /// A session in an empty database that now has this workload's tables and settings.
    pub fn load(&self, server: &Server, scale: f64) -> Result<Session> {
        let mut session = empty_database(server)?;
        self.load_into(&mut session, scale)?;
        Ok(session)
    }

    pub fn load_into(&self, session: &mut Session, scale: f64) -> Result<()> {
        progress(&format!("Loading {}", self.name));
        for statement in self.scaled_setup(scale)?.split(";\n") {
            session.try_run(statement)?;
        }
        session.try_run("CHECKPOINT")?;
        Ok(())
    }
}

pub fn empty_database(server: &Server) -> Result<Session> {
    server.connect().run("DROP DATABASE IF EXISTS bench WITH (FORCE)").run("CREATE DATABASE bench");
    server.connect_to("bench")
}
