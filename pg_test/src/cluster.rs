//! A server with the product that stores its tables, and with that product's workers.

use anyhow::Result;

use crate::server::LOOPBACK;
use crate::{Server, Session};

const WORKERS: usize = 2;
const OWN_SCHEMA: &str = "own";

/// The workers get a transaction's SET LOCAL, and so its `winnow.mode`.
const COORDINATOR_SETTINGS: &str = "citus.propagate_set_commands = local";
const CITUS_SETTINGS: &str = "
    citus.node_conninfo = 'sslmode=disable'
    citus.enable_statistics_collection = off
    citus.enable_repartition_joins = on
    citus.shard_count = 4
    citus.max_cached_conns_per_worker = 4
    max_prepared_transactions = 100
";
const TIMESCALE_SETTINGS: &str = "
    timescaledb.telemetry_level = off
    timescaledb.max_background_workers = 0
    timescaledb.max_tuples_decompressed_per_dml_transaction = 0
";

#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    Citus,
    Timescale,
}

/// Where pg_winnow stands to the product.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Loading {
    /// In `shared_preload_libraries`.
    Before,
    After,
    /// In `session_preload_libraries`.
    Session,
    /// By LOAD, once the product has installed all its hooks.
    Late,
}

impl Product {
    pub const ALL: [Self; 2] = [Self::Citus, Self::Timescale];

    /// Of its extension and its library.
    pub fn name(self) -> &'static str {
        match self {
            Self::Citus => "citus",
            Self::Timescale => "timescaledb",
        }
    }

    /// Citus must come first, and opens connections of its own, which no LOAD reaches.
    pub fn loadings(self) -> &'static [Loading] {
        match self {
            Self::Citus => &[Loading::After, Loading::Session],
            Self::Timescale => &[Loading::After, Loading::Before, Loading::Session, Loading::Late],
        }
    }

    fn settings(self, loading: Loading) -> String {
        let name = self.name();
        let libraries = match loading {
            Loading::Before => format!("'pg_winnow, {name}'"),
            Loading::After => format!("'{name}, pg_winnow'"),
            Loading::Session => format!("'{name}'\nsession_preload_libraries = pg_winnow"),
            Loading::Late => format!("'{name}'"),
        };
        let own = match self {
            Self::Citus => format!("{CITUS_SETTINGS}citus.local_hostname = '{LOOPBACK}'"),
            Self::Timescale => TIMESCALE_SETTINGS.into(),
        };
        format!("shared_preload_libraries = {libraries}\n{own}")
    }
}

pub struct Cluster {
    pub server: Server,
    pub workers: Vec<Server>,
    /// Without one, the server is [starvable](Server::start_starvable).
    pub product: Option<Product>,
    loading: Loading,
}

impl Cluster {
    pub fn plain() -> Result<Self> {
        Ok(Self { server: Server::start_starvable()?, workers: Vec::new(), product: None, loading: Loading::After })
    }

    pub fn start(product: Product, loading: Loading, settings: &str) -> Result<Self> {
        let settings = format!("{}\nsearch_path = '{OWN_SCHEMA}, public'\n{settings}", product.settings(loading));
        if product == Product::Timescale {
            let server = Server::start(&settings)?;
            server.connect().try_run("CREATE EXTENSION timescaledb")?;
            return Ok(Self { server, workers: Vec::new(), product: Some(product), loading });
        }
        let start = |own: &str| {
            let server = Server::start_on_loopback(&format!("{settings}\n{own}"))?;
            server.connect().try_run("CREATE EXTENSION citus")?;
            anyhow::Ok(server)
        };
        let (server, workers) =
            (start(COORDINATOR_SETTINGS)?, (0..WORKERS).map(|_| start("")).collect::<Result<Vec<_>>>()?);
        let mut session = server.connect();
        session.try_run(&format!("SELECT citus_set_coordinator_host('{LOOPBACK}', {})", server.port()))?;
        for worker in &workers {
            session.try_run(&format!("SELECT citus_add_node('{LOOPBACK}', {})", worker.port()))?;
        }
        Ok(Self { server, workers, product: Some(product), loading })
    }

    pub fn try_connect(&self) -> Result<Session> {
        let mut session = self.server.connect_to("postgres")?;
        if self.loading == Loading::Late {
            session.try_run("SELECT 1; LOAD 'pg_winnow'")?;
        }
        Ok(session)
    }

    pub fn connect(&self) -> Session {
        self.try_connect().expect("the server accepts connections")
    }

    /// The schema for new tables, which can be dropped. The products have objects in `public`.
    pub fn schema(&self) -> &'static str {
        if self.product.is_some() { OWN_SCHEMA } else { "public" }
    }

    /// The server, and then its workers.
    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        std::iter::once(&self.server).chain(&self.workers)
    }
}
