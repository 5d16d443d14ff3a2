//! A node under `kimg run`, kept up while a test uses it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};
use tempfile::TempDir;

use crate::project::Project;
use crate::{attempt, kimg, succeed, target_folder};

pub const BUSYBOX: &str = "kimg.local/busybox:1";

/// Long enough for anything that an emulated machine does.
const PATIENCE: Duration = Duration::from_secs(900);

/// Held by whichever test has a node up: two at once starve each other on a small machine.
pub fn turn() -> File {
    let lock = File::open(env!("CARGO_MANIFEST_DIR")).unwrap();
    lock.lock().unwrap();
    lock
}

/// `kimg run RECIPE`, in a folder where a built-in recipe's lock can stay.
pub fn kimg_run(recipe: impl AsRef<Path>) -> Command {
    let mut command = kimg();
    command.current_dir(target_folder()).arg("run").arg(recipe.as_ref());
    command
}

/// Tries until `check` passes. Past `limit`, the test fails with its last complaint.
#[track_caller]
pub fn within<T>(limit: Duration, mut check: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(complaint) => assert!(began.elapsed() < limit, "{complaint}"),
        }
        sleep(Duration::from_millis(250));
    }
}

pub struct Node {
    run: Child,
    /// Holds the run's log, and is its `TMPDIR`.
    folder: TempDir,
    patience: Duration,
    pub cluster_file: PathBuf,
    pub(crate) socks: String,
    kubeconfig: String,
    kubectl: String,
    _turn: File,
}

impl Node {
    pub fn container(recipe: impl AsRef<Path>, options: &[&str]) -> Self {
        Self::in_container(kimg_run(recipe), options)
    }

    /// With the project's store and settings.
    pub fn of_project(project: &Project, options: &[&str]) -> Self {
        Self::in_container(project.kimg("run recipe.toml"), options)
    }

    fn in_container(run: Command, options: &[&str]) -> Self {
        let mut node = Self::start(run, &[&["--container"], options].concat());
        node.patience = Duration::from_secs(120);
        node
    }

    pub fn machine(recipe: impl AsRef<Path>, options: &[&str]) -> Self {
        Self::start(kimg_run(recipe), options)
    }

    fn start(mut command: Command, options: &[&str]) -> Self {
        let (turn, folder) = (turn(), tempfile::tempdir_in("/var/tmp").unwrap());
        let script = r#"printf '%s\n' "$KIMG_CLUSTER" "$KIMG_SOCKS" "$KUBECONFIG" "$(command -v kubectl)"; read _"#;
        command.arg("--console").args(options).args(["--", "sh", "-c", script]);
        command.env("TMPDIR", folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let log = folder.path().join("log");
        let mut run = command.stderr(File::create(&log).unwrap()).spawn().unwrap();

        let mut lines = BufReader::new(run.stdout.take().unwrap()).lines();
        let mut line = || match lines.next() {
            Some(line) => line.unwrap(),
            None => panic!("the node did not come up:\n{}", fs::read_to_string(&log).unwrap()),
        };
        let (cluster_file, socks, kubeconfig, kubectl) = (line().into(), line(), line(), line());
        Self {
            run,
            folder,
            patience: PATIENCE,
            cluster_file,
            socks,
            kubeconfig,
            kubectl,
            _turn: turn,
        }
    }

    #[track_caller]
    pub fn eventually<T>(&self, check: impl FnMut() -> Result<T, String>) -> T {
        within(self.patience, check)
    }

    /// The timeline and the console.
    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    #[track_caller]
    pub fn await_in_log(&self, text: &str, times: usize) {
        self.eventually(|| match self.log() {
            log if log.matches(text).count() >= times => Ok(()),
            log => Err(format!("{text:?} is not {times} times in:\n{log}")),
        });
    }

    /// `kubectl`, with `words` split at spaces.
    pub fn kubectl_command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.kubectl);
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", self.folder.path().join("cache"));
        command.args(words.split(' '));
        command
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        succeed(&mut self.kubectl_command(words))
    }

    /// Starts the pod and Service `web`, which logs "serving" and serves "hello".
    pub fn start_web(&self) {
        let script = "trap exit TERM; echo hello >/index.html; echo serving; httpd -f -h / & wait";
        let run = format!("run web --image={BUSYBOX} --port=80 --expose --command -- sh -c");
        succeed(self.kubectl_command(&run).arg(script));
        self.kubectl(&format!("wait --for=condition=Ready pod/web --timeout={:?}", self.patience));
    }

    /// Fetches `host`'s page from within the pod `web`.
    #[track_caller]
    pub fn assert_web_reaches(&self, host: &str) {
        let fetch = format!("exec web -- busybox timeout 10 wget -qO- http://{host}");
        assert_eq!(self.eventually(|| attempt(&mut self.kubectl_command(&fetch))), "hello");
    }

    /// The run's descendants, each after its parent.
    pub fn processes(&self) -> Vec<u32> {
        let mut found = vec![self.run.id()];
        let mut next = 0;
        while let Some(pid) = found.get(next) {
            let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            for children in tasks.flat_map(|task| fs::read_to_string(task.path().join("children")))
            {
                found.extend(children.split_whitespace().map(|pid| pid.parse::<u32>().unwrap()));
            }
            next += 1;
        }
        found.split_off(1)
    }

    /// A program of the host's or, with `--all`, of the image's, in a container node's namespaces.
    pub fn enter(&self, namespaces: &str) -> Command {
        self.try_enter("cp1", namespaces).expect("the node is up")
    }

    /// Listens in the first control plane's network.
    pub fn listen(&self, address: &str) -> TcpListener {
        let network = File::open(format!("/proc/{}/ns/net", self.init_of("cp1").unwrap())).unwrap();
        let bind = || setns(network, CloneFlags::CLONE_NEWNET).map(|()| TcpListener::bind(address));
        std::thread::scope(|scope| scope.spawn(bind).join().unwrap().unwrap().unwrap())
    }

    /// Moves the calling thread to the network that has the nodes' bridge, `br0`.
    pub fn join_switch(&self) {
        let open = fs::read_dir(format!("/proc/{}/fd", self.run.id())).unwrap().flatten();
        let is_network = |path: &PathBuf| {
            fs::read_link(path).is_ok_and(|it| it.to_string_lossy().starts_with("net:"))
        };
        let switch = open.map(|it| it.path()).find(is_network).unwrap();
        setns(File::open(switch).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
    }

    pub fn try_enter(&self, name: &str, namespaces: &str) -> Option<Command> {
        let mut command = Command::new("nsenter");
        command.args([namespaces, "--target", &self.init_of(name)?.to_string()]);
        Some(command)
    }

    fn init_of(&self, name: &str) -> Option<u32> {
        let read =
            |pid: &u32, file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let is_init = |pid: &u32| {
            read(pid, "comm") == "systemd\n" && read(pid, "cgroup").contains(&format!("-{name}/"))
        };
        self.processes().into_iter().find(is_init)
    }

    /// Runs a script as root on a container node.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        succeed(self.enter("--all").args(["/bin/sh", "-ec", script]))
    }

    pub fn scratch_parent(&self) -> &Path {
        self.folder.path()
    }

    pub fn stop_with(&mut self, signal: &str) -> ExitStatus {
        succeed(Command::new("sh").args(["-c", &format!("kill -s {signal} {}", self.run.id())]));
        // `wait` would close the command's input, and so end it by other means.
        let ended = || self.run.try_wait().unwrap().ok_or_else(|| "kimg still runs".into());
        within(Duration::from_secs(60), ended)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.run.wait().unwrap();
    }
}
