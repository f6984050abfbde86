//! Runs a sandbox as a process on the worker's machine. The sandbox counts as running while its lock file is held.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, sleep};

use crate::{Driver, Result, SandboxSpec, State, TOKEN};

const GRACE: Duration = Duration::from_secs(5);

pub struct Process {
    binary: PathBuf,
    home: PathBuf,
}

impl Process {
    pub fn new(binary: PathBuf, home: &Path) -> Self {
        Self { binary, home: home.into() }
    }

    fn file(&self, name: &str, ending: &str) -> PathBuf {
        self.home.join(format!("sandboxes/{name}.{ending}"))
    }

    fn state(&self, name: &str) -> io::Result<State> {
        match File::open(self.file(name, "lock")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(State::Absent),
            lock => Ok(if lock?.try_lock_shared().is_ok() { State::Stopped } else { State::Running }),
        }
    }
}

#[async_trait::async_trait]
impl Driver for Process {
    async fn ensure(&self, SandboxSpec { name, env, token }: &SandboxSpec) -> Result<()> {
        fs::create_dir_all(self.home.join("sandboxes"))?;
        let mut lock = File::options().create(true).append(true).read(true).open(self.file(name, "lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(()),
            taken => taken.map_err(io::Error::from).and_then(|()| lock.set_len(0))?,
        }
        let mut command = tokio::process::Command::new(&self.binary);
        command
            .arg("sandbox")
            .env_clear()
            .envs(abide_executor::inherited())
            .envs(env)
            .envs(token.iter().map(|token| (TOKEN, token)));
        command.env("ABIDE_HOME", &self.home).current_dir("/").process_group(0);
        // The lock file becomes the child's standard input, so the lock is never released in between.
        let mut child = command
            .stdin(lock.try_clone()?)
            .stdout(Stdio::null())
            .stderr(File::create(self.file(name, "log"))?)
            .spawn()?;
        write!(lock, "{}", child.id().unwrap_or_default())?;
        tokio::spawn(async move { child.wait().await });
        Ok(())
    }

    async fn probe(&self, name: &str) -> Result<State> {
        Ok(self.state(name)?)
    }

    async fn stop(&self, name: &str) -> Result<()> {
        let began = Instant::now();
        while self.state(name)? == State::Running {
            if began.elapsed() > GRACE * 2 {
                return Err(io::Error::other(format!("the process of {name} does not end")).into());
            }
            let pid = fs::read_to_string(self.file(name, "lock"))?.parse().ok().and_then(Pid::from_raw);
            pid.inspect(|pid| {
                _ = kill_process(*pid, if began.elapsed() < GRACE { Signal::TERM } else { Signal::KILL })
            });
            sleep(Duration::from_millis(25)).await;
        }
        Ok(())
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.stop(name).await?;
        // They may be gone already.
        ["log", "lock"].into_iter().for_each(|ending| _ = fs::remove_file(self.file(name, ending)));
        Ok(())
    }

    async fn list(&self) -> Result<BTreeMap<String, State>> {
        let files = fs::read_dir(self.home.join("sandboxes")).into_iter().flatten().flatten();
        let names = files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".lock")?.to_owned()));
        names.map(|name| Ok((name.clone(), self.state(&name)?))).collect()
    }

    async fn startup_error(&self, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.file(name, "log")).ok()?.lines().last()?.to_owned())
    }
}
