//! A throwaway server. It listens only on a socket in its own temporary directory, unless it is one of several.

#![expect(clippy::disallowed_types, reason = "this does not run in a server")]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use crate::Session;

/// Waits for our end of a pipe to close, so the server goes however this process ends.
const JANITOR: &str =
    r#"trap '' INT TERM HUP; read -r _; "$1" -D "$2/data" -m immediate stop >/dev/null 2>&1; rm -rf "$2""#;

const SETTINGS: &str = "
    listen_addresses = ''
    shared_preload_libraries = 'pg_winnow'
    fsync = off
    autovacuum = off
    jit = off
    max_worker_processes = 24
    max_parallel_workers = 16
";

pub const LOOPBACK: &str = "127.0.0.1";

const SEGMENT_PREFIX: &str = "/dev/shm/PostgreSQL.";

/// What a healthy server never logs.
const ALARMS: [&str; 7] =
    ["TRAP:", "PANIC:", "terminated by signal", "panicked", " leak:", " leaked", "was not closed"];

pub struct Server {
    directory: PathBuf,
    bin: PathBuf,
    /// A server refuses to run as root.
    owner: Option<(u32, u32)>,
    janitor: Child,
    /// The length of the log that a test has accounted for.
    excused: AtomicU64,
    /// A library for the server's `LD_PRELOAD`.
    preload: Option<PathBuf>,
    port: u16,
}

fn alarms_in(log: &str) -> Vec<String> {
    let messages = log.lines().filter(|line| !line.starts_with('\t') && !line.contains("STATEMENT:"));
    messages.filter(|line| ALARMS.iter().any(|alarm| line.contains(alarm))).map(String::from).collect()
}

/// The `pg_config` of the installation under test.
pub fn pg_config() -> Result<PathBuf> {
    Ok(std::env::var_os("PG_CONFIG").context("PG_CONFIG is not set; use the make targets")?.into())
}

/// What a program prints, or an error with its complaint.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("could not run {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat())
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Compiles a C file of this crate for the server under test, and returns the library's path in `folder`.
pub fn compile_module(source: &str, folder: &Path) -> Result<PathBuf> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    let library = folder.join(source.with_extension("so").file_name().context("a file")?);
    let headers = output_of(Command::new(pg_config()?).arg("--includedir-server"))?;
    let options = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-Wl,-z,lazy", "-I", &headers];
    output_of(Command::new("cc").args(options).arg(source).arg("-o").arg(&library))?;
    Ok(library)
}

impl Server {
    /// `settings` are lines for postgresql.conf. The extension is created in `template1` and `postgres`.
    pub fn start(settings: &str) -> Result<Self> {
        Self::start_of(&pg_config()?, settings)
    }

    pub fn start_of(pg_config: &Path, settings: &str) -> Result<Self> {
        Self::initialise(pg_config)?.launch_with_extension(settings)
    }

    /// A server that others reach at [`Server::port`] of the loopback address.
    pub fn start_on_loopback(settings: &str) -> Result<Self> {
        let mut server = Self::initialise(&pg_config()?)?;
        server.port = TcpListener::bind((LOOPBACK, 0))?.local_addr()?.port();
        let settings = format!("listen_addresses = '{LOOPBACK}'\nport = {}\n{settings}", server.port);
        server.launch_with_extension(&settings)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// A server in which allocations can be made to fail, by the settings that starve.c describes.
    pub fn start_starvable() -> Result<Self> {
        let mut server = Self::initialise(&pg_config()?)?;
        let library = compile_module("src/starve.c", &server.directory)?;
        let settings = format!("shared_preload_libraries = 'pg_winnow, {}'", library.display());
        server.preload = Some(library);
        server.launch_with_extension(&settings)
    }

    fn launch_with_extension(self, settings: &str) -> Result<Self> {
        self.launch(settings)?;
        for database in ["template1", "postgres"] {
            self.connect_to(database)?.try_run("CREATE EXTENSION pg_winnow")?;
        }
        Ok(self)
    }

    /// A new cluster that is not running. Copying one takes a tenth as long as initdb.
    pub fn initialise(pg_config: &Path) -> Result<Self> {
        static TEMPLATES: Mutex<BTreeMap<PathBuf, Server>> = Mutex::new(BTreeMap::new());
        let template = match TEMPLATES.lock().expect("initdb does not panic").entry(pg_config.into()) {
            Entry::Occupied(known) => known.get().data(),
            Entry::Vacant(place) => place.insert(Self::run_initdb(pg_config)?).data(),
        };
        let server = Self::prepare(pg_config)?;
        output_of(server.command("/bin/cp").arg("-Rp").arg(template).arg(server.data()))?;
        Ok(server)
    }

    fn run_initdb(pg_config: &Path) -> Result<Self> {
        let server = Self::prepare(pg_config)?;
        let options =
            ["--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C", "--data-checksums"];
        output_of(server.command("initdb").args(options).arg("-D").arg(server.data()))?;
        server.configure(SETTINGS)?;
        Ok(server)
    }

    /// A streaming replica of this server.
    pub fn replica(&self, settings: &str) -> Result<Self> {
        let replica = Self::prepare(&pg_config()?)?;
        let options = ["--write-recovery-conf", "--no-sync", "--checkpoint=fast", "-D"];
        output_of(self.client("pg_basebackup").args(options).arg(replica.data()))?;
        replica.launch(settings)?;
        Ok(replica)
    }

    fn prepare(pg_config: &Path) -> Result<Self> {
        let bin = PathBuf::from(output_of(Command::new(pg_config).arg("--bindir"))?);
        let directory = tempfile::Builder::new().prefix("winnow").tempdir()?.keep();
        let id = |flag: &str| anyhow::Ok(output_of(Command::new("id").args([flag, "postgres"]))?.parse::<u32>()?);
        let owner = if fs::metadata(&directory)?.uid() == 0 { Some((id("-u")?, id("-g")?)) } else { None };
        let mut janitor = Command::new("sh");
        janitor.args(["-c", JANITOR, "janitor"]).arg(bin.join("pg_ctl")).arg(&directory).stdin(Stdio::piped());
        if let Some((user, group)) = owner {
            chown(&directory, Some(user), Some(group))?;
            janitor.uid(user).gid(group);
        }
        Ok(Self {
            janitor: janitor.current_dir("/").spawn()?,
            directory,
            bin,
            owner,
            excused: 0.into(),
            preload: None,
            port: 5432,
        })
    }

    fn configure(&self, settings: &str) -> Result<()> {
        let file = self.data().join("postgresql.conf");
        Ok(fs::write(&file, [&fs::read_to_string(&file)?, settings, ""].join("\n"))?)
    }

    pub fn stop(&self) -> Result<()> {
        output_of(self.command("pg_ctl").args(["stop", "--wait", "-D"]).arg(self.data())).map(drop)
    }

    pub fn launch(&self, settings: &str) -> Result<()> {
        self.configure(&format!("{settings}\nunix_socket_directories = '{}'", self.directory.display()))?;
        let mut start = self.command("pg_ctl");
        start.envs(self.preload.iter().map(|library| ("LD_PRELOAD", library)));
        start.args(["start", "--wait", "-D"]).arg(self.data()).arg("-l").arg(self.directory.join("log"));
        output_of(&mut start).map(drop).with_context(|| self.log())
    }

    /// One of the installation's programs, or one with a full path, run as the server's owner.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.bin.join(program));
        command.current_dir(&self.directory);
        // The user's own connection settings must not lead anywhere else.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
            command.env_remove(name);
        }
        if let Some((user, group)) = self.owner {
            command.uid(user).gid(group).env("HOME", &self.directory);
        }
        command
    }

    /// A client program, pointed at this server.
    pub fn client(&self, program: &str) -> Command {
        let mut command = self.command(program);
        command.env("PGHOST", &self.directory).env("PGPORT", self.port.to_string()).env("PGUSER", "postgres");
        command
    }

    pub fn bin(&self) -> &Path {
        &self.bin
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn data(&self) -> PathBuf {
        self.directory.join("data")
    }

    pub fn connect_to(&self, database: &str) -> Result<Session> {
        self.connect_as("postgres", database)
    }

    pub fn connect_as(&self, user: &str, database: &str) -> Result<Session> {
        Ok(Session::new(
            postgres::Config::new()
                .host_path(&self.directory)
                .port(self.port)
                .user(user)
                .dbname(database)
                .connect(postgres::NoTls)?,
        ))
    }

    pub fn connect(&self) -> Session {
        self.connect_to("postgres").expect("the server accepts connections")
    }

    pub fn log_size(&self) -> u64 {
        fs::metadata(self.directory.join("log")).map_or(0, |log| log.len())
    }

    pub fn log(&self) -> String {
        self.log_from(0)
    }

    fn log_from(&self, offset: u64) -> String {
        let mut bytes = Vec::new();
        if let Ok(mut log) = fs::File::open(self.directory.join("log")) {
            log.seek(SeekFrom::Start(offset)).and_then(|_| log.read_to_end(&mut bytes)).expect("the log can be read");
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn alarms(&self) -> Vec<String> {
        alarms_in(&self.log_from(self.excused.load(Relaxed)))
    }

    /// The alarms since the last call, which are then the caller's to report.
    pub fn take_alarms(&self) -> Vec<String> {
        alarms_in(&self.log_from(self.excused.swap(self.log_size(), Relaxed)))
    }

    /// The bytes that each of this server's DSM segments takes in `/dev/shm`, whether or not a process has it mapped.
    pub fn segment_sizes(&self) -> Result<Vec<u64>> {
        // The postmaster maps only the control segment, which dsm.c lays out like this.
        const HEADER_BYTES: usize = 16;
        const ITEM_BYTES: usize = 40;
        let pid = fs::read_to_string(self.data().join("postmaster.pid"))?;
        let maps = fs::read_to_string(format!("/proc/{}/maps", pid.lines().next().context("a process id")?))?;
        let control =
            fs::read(maps.split_whitespace().find(|word| word.starts_with(SEGMENT_PREFIX)).context("no DSM")?)?;
        let word = |at: usize| u32::from_ne_bytes(control[at..at + 4].try_into().expect("four bytes"));
        let items = (0..word(4) as usize).map(|item| HEADER_BYTES + item * ITEM_BYTES);
        let handles = items.filter(|&item| word(item + 4) > 0).map(word);
        Ok(handles
            .filter_map(|handle| Some(fs::metadata(format!("{SEGMENT_PREFIX}{handle}")).ok()?.blocks() * 512))
            .collect())
    }

    /// The sizes of the entries in a folder of the data directory.
    pub fn sizes_in(&self, folder: &str) -> Vec<u64> {
        let entries = fs::read_dir(self.data().join(folder)).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some(entry.metadata().ok()?.len())).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let alarms = self.alarms();
        drop(self.janitor.stdin.take());
        let _ = self.janitor.wait();
        if std::thread::panicking() {
            alarms.iter().for_each(|alarm| eprintln!("in the server's log: {alarm}"));
        } else {
            assert!(alarms.is_empty(), "in the server's log: {alarms:#?}");
        }
    }
}
