//! The program that is watched: starting it under the shim, and ending it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::Stdio;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use plateau_tracer::protocol::{NODE_AGENT_VARIABLE, PYTHONMALLOC_MARK, SOCKET_VARIABLE};

use super::arenas::ARROW_POOL;
use super::ending::{End, Stranger};
use super::guarded::Guarded;
use super::listener::{Listener, Waiting};
use super::tree::Tree;
use crate::halt::{Guard, Halt};
use crate::named::named_enum;
use crate::sensors::node::Agent;
use crate::sensors::process::Process;
use crate::sensors::{files, jvm};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));
const JEMALLOC: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/jemalloc.so"));

named_enum! {
    pub enum Allocator {
        /// Whichever the program has by itself.
        System = "system",
        Jemalloc = "jemalloc",
    }
}

/// What to watch.
#[derive(Debug, Clone)]
pub(crate) enum Program {
    Command(Vec<OsString>, Allocator),
    Pid(u32),
    /// A running process, into which the tracer is loaded.
    Attach(u32),
}

struct Started {
    command: Guarded,
    /// In memory, so that nothing is left behind and no folder has to allow programs.
    _libraries: Vec<File>,
}

pub(crate) struct Target {
    tree: Arc<Mutex<Tree>>,
    /// The marks and pauses of a program that drives itself.
    pub messages: Option<Receiver<Waiting>>,
    started: Option<Started>,
    listener: Option<Listener>,
    /// A process that was already running.
    stranger: Option<Stranger>,
}

impl Target {
    /// `drives_itself` is true of a script, whose input, output and marks matter, and false of a server.
    pub fn open(program: &Program, drives_itself: bool) -> Result<Self> {
        let (command, allocator) = match program {
            Program::Command(command, allocator) => (command, allocator),
            &Program::Pid(pid) => return Self::running(pid),
            &Program::Attach(pid) => return Self::running(pid)?.attach(drives_itself),
        };
        let contents = [SHIM].into_iter().chain((*allocator == Allocator::Jemalloc).then_some(JEMALLOC));
        let libraries: Vec<File> =
            contents.map(in_memory).collect::<Result<_, _>>().context("cannot prepare the shim")?;
        let path = |library: &File| format!("/proc/{}/fd/{}", std::process::id(), library.as_raw_fd());
        let ours = libraries.iter().map(path).collect::<Vec<_>>().join(" ");

        let (listener, mut command) = (Listener::bind()?, Guarded::command(&ours, command));
        command.env(SOCKET_VARIABLE.to_str()?, format!("{} {ours}", listener.name));
        // The shim sees the objects of an interpreter that is loaded late only if they come from `malloc`.
        if std::env::var_os("PYTHONMALLOC").is_none() {
            command.env("PYTHONMALLOC", "malloc").env(PYTHONMALLOC_MARK.to_str()?, "1");
        }
        let [variable, value] = ARROW_POOL;
        command.env(variable, std::env::var_os(variable).unwrap_or(value.into()));
        let java = std::env::var_os("JAVA_TOOL_OPTIONS").unwrap_or_default();
        command.env("JAVA_TOOL_OPTIONS", [jvm::OPTIONS.as_ref(), java.as_os_str()].join(" ".as_ref()));
        // Most programs need no agent, so a temporary folder that cannot be written is no reason to stop.
        let node_agent = Agent::install().ok();
        command.envs(node_agent.as_ref().map(|agent| (NODE_AGENT_VARIABLE, agent.script())));
        if drives_itself {
            command.stdin(Stdio::inherit());
        }
        let command = Guarded::start(command, drives_itself)?;
        let mut tree = Tree::new(command.pid(), true);
        tree.node_agent = node_agent;
        let tree = Arc::new(Mutex::new(tree));
        let messages = listener.serve(tree.clone(), drives_itself)?;
        let started = Some(Started { command, _libraries: libraries });
        Ok(Self { tree, messages, started, listener: Some(listener), stranger: None })
    }

    fn running(pid: u32) -> Result<Self> {
        let stranger = Stranger::open(pid).with_context(|| format!("there is no running process {pid}"))?;
        files::see_as(&Process::open(pid)?);
        Ok(Self {
            tree: Arc::new(Mutex::new(Tree::new(pid, false))),
            messages: None,
            started: None,
            listener: None,
            stranger: Some(stranger),
        })
    }

    /// Attaches to the process and its descendants. One that cannot be traced is judged from /proc, if another can.
    #[cfg(target_arch = "x86_64")]
    fn attach(mut self, drives_itself: bool) -> Result<Self> {
        use super::attach::{attach, wait_for};
        use super::obstacle::{Obstacle, no_table};
        let listener = Listener::bind()?;
        self.messages = listener.serve(self.tree.clone(), drives_itself)?;
        let attach_to = |pid: u32| {
            attach(&Process::open(pid)?, SHIM, &listener.name)?;
            let has_begun = || match self
                .tree()
                .process(pid)
                .map(|watched| (watched.shared().is_some(), &watched.obstacle))
            {
                Some((_, Some(Obstacle::NoTable(cause)))) => anyhow::bail!("it {}", no_table(cause)),
                watched => Ok(watched.and_then(|(has_table, _)| has_table.then_some(()))),
            };
            wait_for("another harness may be attached: the tracer did not start", has_begun)
        };
        let pids = self.tree().traceable_pids();
        let refused = Vec::from_iter(pids.iter().filter_map(|pid| Some((*pid, attach_to(*pid).err()?))));
        if let Some((pid, cause)) = refused.first().filter(|_| refused.len() == pids.len()) {
            anyhow::bail!(
                "cannot attach to process {pid}: {cause:#}. It can still be watched from /proc alone"
            );
        }
        refused
            .into_iter()
            .for_each(|(pid, cause)| self.tree().note_obstacle(pid, Obstacle::Refused(format!("{cause:#}"))));
        self.listener = Some(listener);
        Ok(self)
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn attach(self, _: bool) -> Result<Self> {
        anyhow::bail!("--attach works only on x86-64")
    }

    pub fn tree(&self) -> MutexGuard<'_, Tree> {
        self.tree.lock().expect("the listener does not panic")
    }

    /// `None` while it runs.
    pub fn end(&mut self) -> Option<End> {
        match &mut self.started {
            Some(Started { command, .. }) => command.end(),
            None => self.stranger.as_ref()?.end(),
        }
    }

    /// For a server, which must not end.
    pub fn check(&mut self, guard: &Guard) -> Result<(), Halt> {
        guard.check(self.tree().totals().status.rss_bytes)?;
        match self.end() {
            None => Ok(()),
            Some(End::Success) => Err(Halt::Failed("the server exited".into())),
            Some(End::Unseen) => Err(Halt::Failed("the server ended".into())),
            Some(End::NotStarted(how) | End::Failure(how)) => Err(Halt::Failed(how)),
        }
    }

    /// The end of its output, if the harness started it.
    pub fn last_lines(&self) -> String {
        self.started.as_ref().map_or(String::new(), |started| started.command.last_lines())
    }

    /// Ends the program, if the harness started it. An attach ends only with the tree, whose tables go with it.
    pub fn stop(&mut self) {
        (self.messages, self.started, self.listener) = (None, None, None);
        _ = self.tree.lock().map(|mut tree| tree.node_agent = None);
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.stop();
    }
}

fn in_memory(contents: &[u8]) -> io::Result<File> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    let mut file = unsafe {
        match libc::memfd_create(c"libplateau_shim.so".as_ptr(), libc::MFD_CLOEXEC) {
            ..0 => return Err(io::Error::last_os_error()),
            fd => File::from_raw_fd(fd),
        }
    };
    file.write_all(contents).map(|()| file)
}
