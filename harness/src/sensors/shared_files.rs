//! Files and segments that live in memory: on tmpfs, in a memfd, or System V's. They are in no RSS unless
//! they are mapped, and the kernel cannot drop them.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use plateau_tracer::storage::FILE_NAME;
use procfs::{Current, SharedMemorySegments};

use super::mappings::Mappings;
use super::process::Process;
use crate::evidence::StackId;

const SHM: &str = "/dev/shm";

type FileId = (u64, u64);

fn id(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

fn is_in_memory(path: &Path) -> bool {
    let (path, mut system) =
        (CString::new(path.as_os_str().as_bytes()).unwrap_or_default(), std::mem::MaybeUninit::uninit());
    // SAFETY: `statfs` fills the structure in when it succeeds.
    unsafe {
        libc::statfs(path.as_ptr(), system.as_mut_ptr()) == 0
            && system.assume_init().f_type == libc::TMPFS_MAGIC
    }
}

/// A file's name may hold anything, so only its folder is told.
fn describe(path: &Path) -> String {
    match path.parent().filter(|_| !path.as_os_str().as_bytes().starts_with(b"/memfd:")) {
        Some(folder) => format!("files in {}, which is memory", folder.display()),
        None => "a memfd".into(),
    }
}

/// Some memory in files.
pub(crate) struct Held {
    /// Where they were first closed, if that is known.
    pub stack: Option<StackId>,
    pub object: String,
    pub bytes: u64,
}

/// The files of one process.
#[derive(Default)]
pub(crate) struct SharedFiles {
    /// Those that still have a name.
    known: HashMap<FileId, (PathBuf, Option<StackId>)>,
}

impl SharedFiles {
    /// Remembers the file that `link` leads to.
    pub fn closing(&mut self, link: &Path, stack: Option<StackId>) {
        if let (Ok(file), Ok(path)) = (fs::metadata(link), fs::read_link(link)) {
            let known = self.known.entry(id(&file)).or_insert((PathBuf::new(), None));
            *known = (path, known.1.or(stack));
        }
    }

    /// Takes over what a process that has ended left behind.
    pub fn adopt(&mut self, other: Self) {
        self.known.extend(other.known);
    }

    /// What they hold beyond the pages that the process has mapped, which are in its RSS.
    pub fn read(&mut self, process: &Process, mappings: &Mappings) -> Vec<Held> {
        let mut files: HashMap<FileId, Held> = HashMap::new();
        for link in process.entries("fd") {
            if let Some(file) = fs::metadata(&link).ok().filter(|file| file.is_file() && is_in_memory(&link))
                && let Some(path) = fs::read_link(&link)
                    .ok()
                    .filter(|path| !path.to_string_lossy().contains(&*FILE_NAME.to_string_lossy()))
            {
                files.insert(
                    id(&file),
                    Held { stack: None, object: describe(&path), bytes: 512 * file.blocks() },
                );
                self.closing(&link, None);
            }
        }
        self.known.retain(|known, (path, stack)| {
            let file = locate(path, *known);
            files.extend(file.as_ref().map(|file| {
                (*known, Held { stack: *stack, object: describe(path), bytes: 512 * file.blocks() })
            }));
            file.is_some()
        });
        let segments = SharedMemorySegments::current().map_or(Vec::new(), |segments| segments.0);
        // One that is attached is in somebody's RSS.
        let segments =
            segments.into_iter().filter(|segment| segment.cpid as u32 == process.pid && segment.nattch == 0);
        let segments = segments.map(|segment| Held {
            stack: None,
            object: "System V segments".into(),
            bytes: segment.rss + segment.swap,
        });
        for mapping in &mappings.all {
            files
                .entry(mapping.file_id)
                .and_modify(|held| held.bytes = held.bytes.saturating_sub(mapping.rss_bytes));
        }
        files.into_values().chain(segments).collect()
    }
}

/// The file with this id: at `path`, or beside it if it was written under one name and then given another.
fn locate(path: &mut PathBuf, wanted: FileId) -> Option<Metadata> {
    use std::os::unix::fs::DirEntryExt;
    let is_wanted = |file: &Metadata| id(file) == wanted;
    fs::metadata(&path).ok().filter(is_wanted).or_else(|| {
        let entry = fs::read_dir(path.parent()?).ok()?.flatten().find(|entry| entry.ino() == wanted.1)?;
        *path = entry.path();
        entry.metadata().ok().filter(is_wanted)
    })
}

/// The files in /dev/shm that are new since the first reading. A process that is not traced can make and
/// close one between two readings, and nothing then says whose it is.
#[derive(Default)]
pub(crate) struct StrayFiles {
    before: Option<HashSet<FileId>>,
}

impl StrayFiles {
    pub fn read(&mut self, process: &Process, own: &SharedFiles) -> Held {
        let user = fs::metadata(process.path("")).map(|folder| folder.uid()).ok();
        let files = fs::read_dir(process.path("root").join(&SHM[1..])).into_iter().flatten().flatten();
        let files = Vec::from_iter(
            files.filter_map(|entry| entry.metadata().ok()).filter(|file| Some(file.uid()) == user),
        );
        let before = self.before.get_or_insert_with(|| files.iter().map(id).collect());
        let new =
            files.iter().filter(|file| !before.contains(&id(file)) && !own.known.contains_key(&id(file)));
        Held {
            stack: None,
            object: format!("new files in {SHM}, of this program or another"),
            bytes: new.map(|file| 512 * file.blocks()).sum(),
        }
    }
}
