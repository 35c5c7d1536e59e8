//! The folder of reports. Each file in it is always whole, and it holds a fixed number of them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub(super) const FILES: [&str; 3] = ["report.json", "report.html", "heap.pb.gz"];
/// A service that dies soon after each restart would otherwise push out the report that says why.
const EARLIER_RUNS: usize = 5;

pub(super) struct Folder {
    path: PathBuf,
    /// Held from the first write on.
    lock: Option<File>,
}

/// A file that is missing needs no moving.
fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), lock: None }
    }

    /// Takes the folder for this run, if that has not been done.
    pub fn claim(&mut self) -> io::Result<()> {
        if self.lock.is_none() {
            fs::create_dir_all(&self.path)?;
            let lock = File::open(&self.path)?;
            if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
                return Err(io::Error::other("another monitor is writing there"));
            }
            self.keep_last_run()?;
            self.lock = Some(lock);
        }
        Ok(())
    }

    /// The last run's files are copied, so that there is a report at every moment. The copy comes first, since it may not fit.
    fn keep_last_run(&self) -> io::Result<()> {
        if !self.path.join(FILES[0]).exists() {
            return Ok(());
        }
        let (copy, earlier) =
            (self.path.join(".previous"), |number: usize| self.path.join(format!("previous-{number}")));
        fs::create_dir_all(&copy)?;
        FILES
            .iter()
            .try_for_each(|name| unless_missing(fs::copy(self.path.join(name), copy.join(name)).map(drop)))?;
        FILES
            .iter()
            .try_for_each(|name| unless_missing(fs::remove_file(earlier(EARLIER_RUNS).join(name))))?;
        (1..EARLIER_RUNS)
            .rev()
            .try_for_each(|number| unless_missing(fs::rename(earlier(number), earlier(number + 1))))?;
        fs::rename(copy, earlier(1))
    }

    /// The temporary file has one name, so a monitor that is killed leaves no more than that one.
    pub fn replace(&mut self, contents: [&[u8]; FILES.len()]) -> io::Result<()> {
        self.claim()?;
        let temporary = self.path.join(".next");
        let write = |(name, contents): (&&str, &[u8])| {
            let mut file = File::create(&temporary)?;
            file.write_all(contents).and_then(|()| file.sync_data())?;
            fs::rename(&temporary, self.path.join(name))
        };
        FILES.iter().zip(contents).try_for_each(write).inspect_err(|_| _ = fs::remove_file(&temporary))
    }
}
