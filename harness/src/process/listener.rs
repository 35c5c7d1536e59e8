//! Hears from the shims.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use plateau_tracer::protocol::{Message, PREPARE, Topic};

use super::obstacle::Obstacle;
use super::tree::Tree;
use crate::sensors::process::Process;

/// A message from a process, which waits until this is dropped.
pub(crate) struct Waiting {
    pub pid: u32,
    pub message: Message,
    stream: UnixStream,
}

impl Waiting {
    /// Has the process get ready for a reading, and say when it is.
    pub fn ask_to_prepare(self) {
        // SAFETY: the byte is there. A process that has gone needs no reply.
        unsafe { libc::send(self.stream.as_raw_fd(), [PREPARE].as_ptr().cast(), 1, libc::MSG_NOSIGNAL) };
    }
}

pub(super) struct Listener {
    pub name: String,
    socket: UnixListener,
}

impl Listener {
    pub fn bind() -> io::Result<Self> {
        let name = format!("plateau-{}-{:016x}", std::process::id(), fastrand::u64(..));
        Ok(Self { socket: UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?, name })
    }

    /// Deals with messages on a thread of its own. With `passes_on`, marks and pauses are the caller's to deal with.
    pub fn serve(&self, tree: Arc<Mutex<Tree>>, passes_on: bool) -> io::Result<Option<Receiver<Waiting>>> {
        let (socket, (sender, messages)) = (self.socket.try_clone()?, passes_on.then(mpsc::channel).unzip());
        let root = tree.lock().expect("a reading does not panic").root();
        std::thread::spawn(move || {
            socket
                .incoming()
                .map_while(Result::ok)
                .for_each(|stream| _ = hear(stream, root, &tree, sender.as_ref()))
        });
        Ok(messages)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: it wakes the listener's thread, which then ends.
        unsafe { libc::shutdown(self.socket.as_raw_fd(), libc::SHUT_RDWR) };
    }
}

fn peer(stream: &UnixStream) -> u32 {
    let (mut peer, mut length) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as u32);
    // SAFETY: the option is a `ucred`.
    unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    peer.pid as u32
}

/// Anyone on the machine can connect, so only the watched processes are listened to.
fn hear(
    mut stream: UnixStream,
    root: u32,
    tree: &Mutex<Tree>,
    caller: Option<&Sender<Waiting>>,
) -> io::Result<()> {
    let (pid, mut bytes) = (peer(&stream), [0; size_of::<Message>()]);
    let tree = || tree.lock().expect("a reading does not panic");
    if !std::iter::successors(Some(pid), |pid| Process::open(*pid).ok()?.parent())
        .any(|ancestor| ancestor == root)
    {
        return Ok(());
    }
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.read_exact(&mut bytes)?;
    let waiting = Waiting { pid, message: Message::from_bytes(bytes), stream };
    match (waiting.message.topic(), caller) {
        (Some(Topic::Started), _) => tree().attach(pid, waiting.message.number)?,
        (Some(Topic::NotStarted), _) => tree().note_obstacle(
            pid,
            Obstacle::NoTable(io::Error::from_raw_os_error(waiting.message.number as i32)),
        ),
        (Some(Topic::Lifeline), _) => tree().lifelines.push(waiting.stream),
        (Some(Topic::Closing), _) => tree().note_closing(pid, &waiting.message),
        // If the caller has stopped listening, this drops the stream and the process goes on.
        (_, Some(caller)) => drop(caller.send(waiting)),
        (Some(Topic::Paused), None) => {
            tree().set_preparing(pid, true);
            waiting.ask_to_prepare();
        }
        (Some(Topic::Prepared), None) => tree().set_preparing(pid, false),
        _ => {}
    }
    Ok(())
}
