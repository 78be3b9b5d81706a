//! `redis-server`, alone or as a Cluster.

use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{Client, FromRedisValue};
use tempfile::TempDir;

use super::process::{PATIENCE, Port, Process, find, search_path, wait_until};

const SLOTS: usize = 16_384;

pub(crate) struct Redis {
    process: Option<Process>,
    options: Vec<String>,
    port: Port,
    directory: TempDir,
}

impl Redis {
    /// A server that keeps nothing on disk.
    pub(crate) fn start() -> Self {
        Self::start_with(&[])
    }

    /// A server that logs each write before it answers.
    pub(crate) fn start_persistent() -> Self {
        Self::start_with(&["--appendonly", "yes", "--appendfsync", "always"])
    }

    pub(crate) fn start_with(options: &[&str]) -> Self {
        let mut redis = Self {
            process: None,
            options: options.iter().map(ToString::to_string).collect(),
            port: Port::reserve(),
            directory: TempDir::new().unwrap(),
        };
        redis.restart();
        redis
    }

    /// Ends the server with `kill -9`.
    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the server if it runs, and starts it on the same port and files.
    pub(crate) fn restart(&mut self) {
        self.kill();
        let program = find("redis-server", "redis-server", search_path()).join("redis-server");
        let mut command = Process::command(&program, "KILL");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &self.port().to_string()]);
        command.args(&self.options);
        let ready = "Ready to accept connections";
        self.process = Some(Process::start(&mut command, self.directory.path(), ready));
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.number()
    }

    pub(crate) fn url(&self) -> String {
        url(self.port())
    }

    pub(crate) async fn connect(&self) -> ConnectionManager {
        connect(&self.url()).await
    }

    /// Runs one command on a connection of its own.
    pub(crate) fn run<T: FromRedisValue>(&self, command: &[&str]) -> T {
        self.query(redis::cmd(command[0]).arg(&command[1..]))
    }

    pub(crate) fn query<T: FromRedisValue>(&self, command: &redis::Cmd) -> T {
        command.query(&mut Client::open(self.url()).unwrap().get_connection().unwrap()).unwrap()
    }

    /// How often the server has run `command`, given in lower case.
    pub(crate) fn calls(&self, command: &str) -> u64 {
        let stats: String = self.run(&["INFO", "commandstats"]);
        let after = stats.split_once(&format!("cmdstat_{command}:calls="));
        after.map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
    }
}

pub(crate) fn url(port: u16) -> String {
    format!("redis://127.0.0.1:{port}")
}

/// A connection whose own timeouts never fire, so that only the layers' deadlines do.
pub(crate) async fn connect(url: &str) -> ConnectionManager {
    let config = ConnectionManagerConfig::new()
        .set_response_timeout(Some(PATIENCE))
        .set_connection_timeout(Some(PATIENCE))
        .set_max_delay(std::time::Duration::from_millis(100));
    ConnectionManager::new_with_config(Client::open(url).unwrap(), config).await.unwrap()
}

/// Primaries that share the slots evenly.
pub(crate) struct Cluster {
    pub(crate) nodes: Vec<Redis>,
    bus_ports: Vec<Port>,
}

impl Cluster {
    pub(crate) fn start(size: usize) -> Self {
        let bus_ports: Vec<_> = (0..size).map(|_| Port::reserve()).collect();
        let nodes: Vec<_> = bus_ports.iter().map(start_node).collect();
        for (index, node) in nodes.iter().enumerate() {
            let slots: Vec<_> = (SLOTS * index / size..SLOTS * (index + 1) / size).collect();
            node.query::<()>(redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots));
            for (other, bus) in nodes.iter().zip(&bus_ports).take(index) {
                let address = ("127.0.0.1", other.port(), bus.number());
                node.query::<()>(redis::cmd("CLUSTER").arg("MEET").arg(address));
            }
        }
        let is_up = |node: &Redis| node.run::<String>(&["CLUSTER", "INFO"]).contains("state:ok");
        wait_until("the Cluster has formed", || nodes.iter().all(is_up));
        Self { nodes, bus_ports }
    }

    pub(crate) async fn connect(&self) -> ClusterConnection {
        let client = ClusterClient::builder(self.nodes.iter().map(Redis::url));
        client.connection_timeout(PATIENCE).build().unwrap().get_async_connection().await.unwrap()
    }
}

fn start_node(bus: &Port) -> Redis {
    let bus = bus.number().to_string();
    let cluster = ["--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"];
    Redis::start_with(&[&cluster[..], &["--cluster-port", &bus]].concat())
}
